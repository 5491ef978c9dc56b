package diagnose

import (
	"cmp"
	"fmt"
	"path"
	"strconv"
	"strings"

	"al.essio.dev/pkg/shellescape"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func command(argv ...string) string { return shellescape.QuoteCommand(argv) }

func kubectl(s evidence.Snapshot, args ...string) string {
	return command(append([]string{"kubectl", "-n", s.Pod.Namespace}, args...)...)
}

func podEvents(s evidence.Snapshot) string { return kubectl(s, "events", "--for", "pod/"+s.Pod.Name) }

func podsOfNode(pod *corev1.Pod) string {
	return command("kubectl", "get", "pods", "--all-namespaces", "--field-selector", "spec.nodeName="+pod.Spec.NodeName)
}

func write(value, file string) string { return "echo " + value + " > " + shellescape.Quote(file) }

// resume is the advice for a process that a signal or a debugger has stopped.
func resume(pid int) (advice, cmd string) {
	return "find what stopped it, then resume it", fmt.Sprintf("kill -CONT %d", pid)
}

// thaw is the advice for a cgroup that is frozen by that control file.
func thaw(control string) (advice, cmd string) {
	return "find what froze the cgroup, then thaw it", write(cmp.Or(when(cgroupV1(control), "THAWED"), "0"), control)
}

// showSpec shows one field of a container, such as its lifecycle.
func showSpec(s evidence.Snapshot, container, field string) string {
	list := "containers"
	if evidence.IsInit(s.API, container) {
		list = "initContainers"
	}
	return kubectl(s, "get", "pod", s.Pod.Name, "-o", fmt.Sprintf("jsonpath={.spec.%s[?(@.name==%q)].%s}", list, container, field))
}

// showPIDs leaves out the processes' arguments, which may be secrets.
func showPIDs(pids ...int) string {
	list := make([]string, len(pids))
	for i, pid := range pids {
		list[i] = strconv.Itoa(pid)
	}
	return command("ps", "-o", "pid,ppid,stat,etime,wchan:24,comm", "-p", strings.Join(list, ","))
}

// journal reads a daemon's latest lines, or those of them that have the text. It goes by the program's name, as the
// unit's differs among platforms, and the process may have ended.
func journal(program, text string) string {
	const commLength = 15
	match := "_COMM=" + program[:min(len(program), commLength)]
	if text == "" {
		return command("journalctl", "--no-pager", "--lines", "50", match)
	}
	return command("journalctl", "--no-pager", "--boot", match) + " | " + command("grep", "-F", "-e", text) + " | tail -n 50"
}

func kubeletLog(s evidence.Snapshot, text string) string {
	return journal(cmp.Or(s.Node.Host.Kubelet.Name, "kubelet"), text)
}

func runtimeLog(s evidence.Snapshot, text string) string {
	// A runtime that is down is known by its socket, such as crio.sock.
	return journal(cmp.Or(s.Node.Host.Runtime.Name, strings.TrimSuffix(path.Base(s.Node.Runtime.Socket), ".sock")), text)
}

// heavyWriters needs no tool that a node may lack.
const heavyWriters = "grep -s ^write_bytes /proc/[0-9]*/io | sort -k2 -n | tail -n 5"

// connections lists a process's sockets, from its own network namespace.
func connections(pid int) string {
	return fmt.Sprintf("nsenter --net --target %d ss --tcp --udp --numeric --processes | grep -F pid=%[1]d,", pid)
}

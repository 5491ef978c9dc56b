package diagnose

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"al.essio.dev/pkg/shellescape"
	corev1 "k8s.io/api/core/v1"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The functions in this file make the commands and the parts of sentences that all rules use.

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

// when is a part of a sentence that is there only if it is true.
func when(holds bool, text string) string {
	if holds {
		return text
	}
	return ""
}

// clauses joins those that are not empty.
func clauses(all ...string) string {
	return strings.Join(filter(all, func(clause string) bool { return clause != "" }), ", ")
}

// asFacts leaves out the empty texts.
func asFacts(texts ...string) (facts []Fact) {
	for _, text := range texts {
		if text != "" {
			facts = append(facts, Fact{Text: text})
		}
	}
	return facts
}

// withDetail adds the detail in parentheses, if there is one.
func withDetail(text, detail string) string {
	return strings.TrimSuffix(text+" ("+detail+")", " ()")
}

// listOf writes "container a", "containers a, b", or a few and how many more.
func listOf(noun string, names []string) string {
	return english.PluralWord(len(names), noun, "") + " " + safetext.Some(names, 3)
}

// find returns the first element that fits, or else a zero one.
func find[T any](list []T, fits func(T) bool) (first T, found bool) {
	if i := slices.IndexFunc(list, fits); i >= 0 {
		return list[i], true
	}
	return first, false
}

// filter returns the elements that fit, and leaves the list as it is.
func filter[T any](list []T, fits func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), func(element T) bool { return !fits(element) })
}

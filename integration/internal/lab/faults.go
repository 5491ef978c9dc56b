package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab/fault"
)

// Fault is a fault in force. It is lifted when the test ends, if not before.
type Fault struct {
	// PID is the culprit, where one exists from the start: a lock's holder, a stopped process.
	PID int
	// Path is the lock file, the mount point or the frozen cgroup.
	Path string

	n    *Node
	file string
	lift func()
}

func (n *Node) newFault(lift func()) *Fault {
	f := &Fault{n: n, lift: sync.OnceFunc(lift)}
	n.t.Cleanup(f.lift)
	return f
}

// Lift ends the fault; whatever hangs on it goes on.
func (f *Fault) Lift() { f.lift() }

// Hits returns the PID of each CNI plugin or runc that has hung on the fault so far.
func (f *Fault) Hits() []int {
	content, _ := f.n.readFile(f.file + ".hit")
	var pids []int
	for field := range strings.FieldsSeq(string(content)) {
		if pid, err := strconv.Atoi(field); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// WaitHit waits until a plugin or runc hangs on the fault, and returns its PID.
func (f *Fault) WaitHit() int {
	f.n.t.Helper()
	f.n.Eventually("the fault strikes", func() error {
		if len(f.Hits()) == 0 {
			return errors.New("nothing has run into it")
		}
		return nil
	})
	return f.Hits()[0]
}

// fileFault is a fault that lasts as long as its file, which the caller writes.
func (n *Node) fileFault(suffix string) *Fault {
	file := fault.Dir + "/" + n.unique("fault") + suffix
	f := n.newFault(func() { n.Remove(file) })
	f.file = file
	return f
}

func (f *Fault) arm(hang fault.Hang) *Fault {
	f.n.t.Helper()
	encoded, err := json.Marshal(hang)
	f.n.check(err, "encoding a fault")
	f.n.WriteFile(f.file, string(encoded))
	return f
}

// hold starts a program of package fault that holds path until the fault is lifted, and returns once it does.
func (n *Node) hold(program, path string) *Fault {
	n.t.Helper()
	f := n.fileFault(".hold")
	n.WriteFile(f.file, "")
	pid := n.Spawn(program, path, f.file)
	n.Eventually(program+" holds "+path, func() error {
		if len(f.Hits()) == 0 {
			return fmt.Errorf("it has not yet: %s", n.Log("faults"))
		}
		return nil
	})
	f.PID, f.Path = pid, path
	return f
}

// CNIPlugin is the name of the plugin that HangCNI hangs.
const CNIPlugin = "lab-cni"

// CNIHang says how the CNI plugin hangs. The zero value sleeps in every ADD.
type CNIHang struct {
	// OnDel hangs DEL and not ADD.
	OnDel bool
	// Once lets every later call through.
	Once bool
	// Lock has the plugin wait for a child, iptables, which waits for a file lock that iptables-restore holds.
	// The fault has the lock's Path and the holder's PID.
	Lock bool
	// ChildSurvives has the plugin wait for a child (cni-child, unless Lock is set) that outlives it when containerd
	// kills it, and so keeps containerd's handler blocked.
	ChildSurvives bool
}

// FailCNI has every ADD for a pod, which need not exist yet, fail with the message.
func (n *Node) FailCNI(pod *corev1.Pod, message string) *Fault {
	n.t.Helper()
	hang := fault.Hang{Program: fault.CNIPlugin, Verb: "ADD", Error: message}
	n.aim(&hang, pod)
	return n.fileFault(".json").arm(hang)
}

// FailCNIDel is FailCNI for DEL.
func (n *Node) FailCNIDel(pod *corev1.Pod, message string) *Fault {
	n.t.Helper()
	hang := fault.Hang{Program: fault.CNIPlugin, Verb: "DEL", Error: message}
	n.aim(&hang, pod)
	return n.fileFault(".json").arm(hang)
}

// RunInCNI has the CNI plugin wait for a command in every ADD for a pod, which need not exist yet.
func (n *Node) RunInCNI(pod *corev1.Pod, argv ...string) *Fault {
	n.t.Helper()
	hang := fault.Hang{Program: fault.CNIPlugin, Verb: "ADD", Child: argv}
	n.aim(&hang, pod)
	return n.fileFault(".json").arm(hang)
}

// HangCNI hangs the CNI plugin for a pod, which need not exist yet. With a nil pod it hangs for every pod.
func (n *Node) HangCNI(pod *corev1.Pod, how CNIHang) *Fault {
	n.t.Helper()
	hang := fault.Hang{Program: fault.CNIPlugin, Verb: "ADD", Once: how.Once, ChildSurvives: how.ChildSurvives}
	if how.OnDel {
		hang.Verb = "DEL"
	}
	n.aim(&hang, pod)
	f := n.fileFault(".json")
	switch {
	case how.Lock:
		holder := n.hold(fault.LockHolder, "/run/"+n.unique("xtables")+".lock")
		disarm := f.lift
		f.PID, f.Path, f.lift = holder.PID, holder.Path, func() { disarm(); holder.Lift() }
		hang.Child = []string{fault.LockWaiter, holder.Path}
	case how.ChildSurvives:
		hang.Child = []string{fault.CNIChild, f.file}
	}
	return f.arm(hang)
}

// RuncHang says which runs of runc hang.
type RuncHang struct {
	// Verb is runc's: create, start, exec, kill, delete and so on.
	Verb string
	// Container is the name of a container of the pod, or empty for its sandbox.
	Container string
	// Once lets every later run through.
	Once bool
}

// HangRunc hangs runc for a pod, which need not exist yet. With a nil pod it hangs for every pod.
func (n *Node) HangRunc(pod *corev1.Pod, how RuncHang) *Fault {
	n.t.Helper()
	hang := fault.Hang{Program: fault.RuncWrapper, Verb: how.Verb, Container: how.Container, Once: how.Once}
	n.aim(&hang, pod)
	return n.fileFault(".json").arm(hang)
}

func (n *Node) aim(hang *fault.Hang, pod *corev1.Pod) {
	n.t.Helper()
	if pod == nil {
		n.requirePrivate("a fault for every pod")
		return
	}
	hang.Namespace, hang.Pod = pod.Namespace, pod.Name
}

// DeadMount mounts a filesystem that never answers at the fault's Path, for use with HostPath. Lifting it fails the
// calls that were blocked, and leaves an empty folder.
func (n *Node) DeadMount() *Fault {
	n.t.Helper()
	path := "/var/lib/lab/mounts/" + n.unique("dead")
	n.Mkdir(path)
	return n.hold(fault.DeadFS, path)
}

// LockFile has another process hold a POSIX lock on a file, as podman does on CRI-O's store.
func (n *Node) LockFile(path string) *Fault {
	n.t.Helper()
	n.requirePrivate("a lock on one of the node's files")
	return n.hold(fault.StoreLocker, path)
}

// StopShim stops the shim of a running pod with SIGSTOP. That also hangs ListContainerStats for the whole node.
func (n *Node) StopShim(pod *corev1.Pod) *Fault {
	n.t.Helper()
	for _, sandbox := range n.Sandboxes(pod) {
		for _, p := range n.Processes() {
			if strings.HasPrefix(filepath.Base(p.Argv[0]), "containerd-shim") && slices.Contains(p.Argv, sandbox.Id) {
				return n.stopProcess(p.PID)
			}
		}
	}
	n.t.Fatalf("pod %s has no shim", pod.Name)
	return nil
}

func (n *Node) stopProcess(pid int) *Fault {
	n.t.Helper()
	n.check(n.SignalProcess(pid, syscall.SIGSTOP), "stopping a process")
	// It may have been killed meanwhile, as a frozen observer is.
	f := n.newFault(func() { _ = n.SignalProcess(pid, syscall.SIGCONT) })
	f.PID = pid
	n.Eventually(fmt.Sprintf("process %d is stopped", pid), func() error {
		if p, alive := n.Process(pid); alive && p.State != "T" {
			return fmt.Errorf("it is in state %s", p.State)
		}
		return nil
	})
	return f
}

// FreezeCgroup freezes the cgroup of a running pod, which is the parent of its containers' and so beyond runc's power
// to thaw. Only under cgroup v1 does that keep SIGKILL from working.
func (n *Node) FreezeCgroup(pod *corev1.Pod) *Fault {
	n.t.Helper()
	root, file, frozen, thawed := "/sys/fs/cgroup/freezer", "freezer.state", "FROZEN", "THAWED"
	if n.Try("test", "-e", root).Status != 0 {
		root, file, frozen, thawed = "/sys/fs/cgroup", "cgroup.freeze", "1", "0"
	}
	class := strings.ToLower(string(n.Get(pod).Status.QOSClass))
	path := filepath.Join(root, "kubepods", strings.TrimPrefix(class, "guaranteed"), "pod"+string(pod.UID))
	if n.inGuest {
		path = strings.TrimSpace(n.Run("find", root+"/kubepods.slice", "-name", "*pod"+strings.ReplaceAll(string(pod.UID), "-", "_")+".slice"))
	}
	set := func(value string) error {
		return n.Command(context.Background(), "sh", "-c", `echo "$0" >"$1"`, value, path+"/"+file).Run()
	}
	n.check(set(frozen), "freezing the pod's cgroup")
	// The cgroup may be gone by then.
	f := n.newFault(func() { _ = set(thawed) })
	f.Path = path
	n.Eventually("the cgroup is frozen", func() error {
		if state := strings.TrimSpace(n.ReadFile(path + "/" + file)); state != frozen {
			return errors.New("it is " + state)
		}
		return nil
	})
	return f
}

package diagnose

import (
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// proveProcessUnkillable explains a container that was killed, yet whose process sleeps on in the kernel.
func proveProcessUnkillable(s evidence.Snapshot) (Cause, bool) {
	// Descendants first: a container's PID 1 waits for all the others.
	for _, p := range slices.Backward(s.Host.Processes) {
		if p.Role != evidence.InContainer || p.Dying < hangsAfter || !s.Awaits(p) {
			continue
		}
		t, asleep := find(p.Threads, func(t evidence.Thread) bool { return t.Asleep >= hangsAfter && t.State != 'Z' })
		if !asleep {
			continue // it is getting on, as when it frees a lot of memory
		}
		path := pathFrom(s, p)
		unreaped := len(path) > 2 && t.In("zap_pid_ns_processes")
		if !unreaped && t.In("zap_pid_ns_processes") && slices.ContainsFunc(s.Host.Processes, func(other evidence.Process) bool {
			return other.Role == evidence.InContainer && other.ContainerID == p.ContainerID && other.PID != p.PID && other.Runnable()
		}) {
			continue // it waits for one that is getting on
		}
		cause := Cause{
			Summary:        fmt.Sprintf("%s in %s was killed but is stuck in the kernel", p.Name, containerOf(s, p)),
			Advice:         "ask the node's operator; no signal helps, and deleting the pod by force leaves the process behind",
			OperatorAdvice: "if the device or driver in the kernel stack does not recover, drain and reboot the node; first read the kernel's log",
			Command:        "dmesg | tail -n 50",
			Evidence: []Fact{
				{Text: fmt.Sprintf("%s is still there %s after it was killed or began to exit", p.Ref(), safetext.Duration(p.Dying)), PID: p.PID},
				stackFact(t, p.PID),
			},
			Step: stopStep(s, p),
		}
		for _, name := range s.Node.Host.Suspended {
			cause.Evidence = append(cause.Evidence, Fact{Text: "device-mapper device " + name + " is suspended"})
		}
		if unreaped {
			cause.Evidence = cause.Evidence[:1]
			cause = cause.along(s, path)
			cause.Summary = containerOf(s, p) + " cannot end until a process outside it collects a dead child"
			cause.Advice = "ask the node's operator to end that process, which is often a debugging tool"
			cause.OperatorAdvice = fmt.Sprintf("resume or end process %d, and the container ends at once; first see what it is", path[2].PID)
			cause.Command = showPIDs(path[2].PID)
		}
		return cause, true
	}
	return killMissed(s)
}

// killMissed explains a process that never got SIGKILL: where a container has no PID namespace of its own, the OCI
// runtime kills whatever is in its cgroup.
func killMissed(s evidence.Snapshot) (Cause, bool) {
	if !s.Stopping() || s.Call.IsZero() || s.Node.Now.Sub(s.Call) < s.Granted+hangsAfter {
		return Cause{}, false
	}
	for _, p := range s.Host.Processes {
		if p.Strayed && !p.NamespaceInit && p.Dying == 0 && s.Awaits(p) {
			return Cause{
				Summary:        fmt.Sprintf("%s in %s is outside its cgroup, where the OCI runtime looks for what to kill", p.Name, containerOf(s, p)),
				Advice:         "ask the node's operator to kill that process; deleting the pod by force leaves it behind",
				OperatorAdvice: fmt.Sprintf("end process %d with SIGKILL, and the stop goes on; first see where it was moved to", p.PID),
				Command:        fmt.Sprintf("cat /proc/%d/cgroup", p.PID),
				Evidence:       []Fact{{Text: fmt.Sprintf("the shim has %s as the main process, and it is in no container's cgroup", p.Ref()), PID: p.PID}},
				Step:           stopStep(s, p),
			}, true
		}
	}
	return Cause{}, false
}

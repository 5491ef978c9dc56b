package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var runtimeBlocked = Kind{Code: "runtime-blocked", Traits: HoldsCall | Hang, Prove: proveRuntimeBlocked}

// proveRuntimeBlocked explains a call whose goroutine in the runtime stands still.
func proveRuntimeBlocked(s evidence.Snapshot) (Cause, bool) {
	// A CNI plugin or an OCI runtime that is at work has a cause of its own once it hangs.
	if slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
		return p.Head && (p.Role == evidence.AsCNIPlugin || p.Role == evidence.AsOCIRuntime)
	}) {
		return Cause{}, false
	}
	for _, method := range callsOf(s) {
		for _, t := range trails(s.Work, evidence.AsRuntime) {
			t, stands := t.blockedPrefix()
			if !stands || !t[0].In(")."+string(method)) || waitsByDesign(s, method, t.own().last()) {
				continue
			}
			cause := blockedIn(s, "the runtime", t)
			if t.last().CallsShim() {
				cause.Culprit = ""
				cause.noteShim(s)
			}
			if s.MayHide(method) {
				cause.Step = method
			}
			return cause, true
		}
	}
	return Cause{}, false
}

// callsOf returns the CRI methods that the step is waiting for. Without the proxy, the kubelet's stacks show them.
func callsOf(s evidence.Snapshot) (methods []step.Name) {
	switch {
	case s.Call.IsZero():
		for _, g := range s.Work {
			if method := criCall(g); method != "" && !g.Holds && g.Still >= hangsAfter && !s.NoCall() {
				methods = append(methods, method)
			}
		}
		return methods
	case s.Node.Now.Sub(s.Call) < hangsAfter:
		return nil
	case s.Step.Is(step.Hook):
		return []step.Name{step.ExecSync}
	}
	return []step.Name{s.Step}
}

// waitsByDesign reports whether the goroutine waits for the workload or a registry, whose progress no stack shows.
func waitsByDesign(s evidence.Snapshot, method step.Name, g evidence.Goroutine) bool {
	if inLockOrSyscall(g) {
		return false
	}
	switch {
	case g.Pauses(), method == step.PullImage, g.In(").PullImage"):
		return true
	case method == step.ExecSync:
		return !g.In("drainExecSyncIO") && (!g.CallsShim() || g.In(").Wait"))
	case g.In(").waitContainerStop"):
		// The runtime counts the grace period from the signal, which may have been held up.
		notKilled := slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
			return p.Head && p.Main && p.Dying == 0 && concerns(s, p.ContainerID)
		})
		return s.Call.IsZero() || s.Node.Now.Sub(s.Call) < s.Granted+hangsAfter || notKilled && g.Still < s.Granted+hangsAfter
	}
	return false
}

// noteShim follows the runtime's call into the pod's shim.
func (c *Cause) noteShim(s evidence.Snapshot) {
	for _, t := range trails(s.Work, evidence.AsShim) {
		if t, stands := t.blockedPrefix(); stands {
			c.Summary += ", which waits for " + awaited(t.last())
			c.OperatorAdvice = "search the runtime's log and its bug reports for " + functionOf(t.last()).Short() +
				"; a restart of the runtime leaves the shim as it is. Print the stacks"
			c.Evidence = append(trailFacts(s, t), c.Evidence...)
			return
		}
	}
}

var kubeletBlocked = Kind{Code: "kubelet-blocked", Traits: Hang, Prove: proveKubeletBlocked}

// proveKubeletBlocked explains a pod whose goroutine in the kubelet stands still, outside any call to the runtime.
func proveKubeletBlocked(s evidence.Snapshot) (Cause, bool) {
	if !s.Call.IsZero() || s.Pod.UID == "" || !s.Step.Is(step.Lifecycle) {
		return Cause{}, false
	}
	for _, t := range trails(s.Work, evidence.AsKubelet) {
		if t, stands := t.blockedPrefix(); stands && !kubeletWaitsByDesign(s, t.own().last()) {
			return blockedIn(s, "the kubelet", t), true
		}
	}
	// The main loop starts the worker of a new pod, and tells an idle one of a deletion.
	needsLoop := len(s.Work) == 0 || s.Deleting && len(s.Work) == 1 && s.Work[0].Idle()
	if !needsLoop || !s.Step.Is(step.Assumed) {
		return Cause{}, false
	}
	for _, t := range trails(s.Node.Stacks.MainLoop, evidence.AsKubelet) {
		if t, stands := t.blockedPrefix(); stands {
			cause := blockedIn(s, "the kubelet", t)
			cause.Summary = fmt.Sprintf("the pod waits behind %s: the kubelet's main loop is blocked%s, waiting for %s",
				whoseWork(s, t[0]), while(t.own()), awaited(t.own().last()))
			return cause, true
		}
	}
	return Cause{}, false
}

// patient has the kubelet's functions that wait for the workload, or for their turn to pull.
var patient = []string{
	"lifecycle.(*handlerRunner).", ").executePreStopHook", "(*terminationOrdering).waitForTurn",
	"ImagePuller).", "(*imageManager).pullImage", "(*imageManager).EnsureImageExists",
}

func kubeletWaitsByDesign(s evidence.Snapshot, g evidence.Goroutine) bool {
	// Every sync waits for the next relist, so two looks can find two such waits. It is one only if the relist stands too.
	if g.In(").GetNewerThan") {
		return longestStill(s.Node.Stacks.Kubelet, func(g evidence.Goroutine) bool { return g.In("PLEG).Relist") }) == nil
	}
	isPatient := slices.ContainsFunc(patient, func(part string) bool { return strings.Contains(functionOf(g).Function, part) })
	return g.Idle() || g.Pauses() || criCall(g) != "" || isPatient && !inLockOrSyscall(g)
}

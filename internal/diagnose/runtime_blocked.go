package diagnose

import (
	"slices"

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
			if !stands || !t[:1].in(")."+string(method)) || waitsByDesign(s, method, t.own().last()) {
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
	in := trail{g}.in
	switch {
	case g.Pauses(), method == step.PullImage, in(").PullImage"):
		return true
	case method == step.ExecSync:
		return !in("drainExecSyncIO") && (!g.CallsShim() || in(").Wait"))
	case in(").waitContainerStop"):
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

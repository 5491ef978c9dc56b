package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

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
	if _, awaitsRelist := g.In(").GetNewerThan"); awaitsRelist {
		return longestStill(s.Node.Stacks.Kubelet, func(g evidence.Goroutine) bool { _, in := g.In("PLEG).Relist"); return in }) == nil
	}
	isPatient := slices.ContainsFunc(patient, func(part string) bool { return strings.Contains(functionOf(g).Function, part) })
	return g.Idle() || g.Pauses() || criCall(g) != "" || isPatient && !inLockOrSyscall(g)
}

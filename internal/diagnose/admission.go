package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// The functions in this file say whether the kubelet has taken up a pod's creation or deletion.

// unadmitted reports whether the kubelet has done nothing for a pod: it has no start time, no directory and no sandbox.
func unadmitted(s evidence.Snapshot) bool {
	return s.Step.Is(step.Assumed) && s.API != nil && s.API.Status.StartTime == nil && !s.Deleting &&
		s.Volumes.Began.IsZero() && len(s.InRuntime().Sandboxes) == 0
}

// stopNotBegun reports whether a deleted pod still runs, and no call to stop it is seen. Where calls are hidden, one
// may be in flight all the same. A preStop hook that makes no call is only inferred from the deletion.
func stopNotBegun(s evidence.Snapshot) bool {
	return s.Deleting && s.Call.IsZero() && s.Failure.Step == "" && s.Pull.Phase == "" && s.InRuntime().Alive() &&
		(s.Step.Is(step.Assumed) || s.Step == step.PreStopHook || s.Step == step.StopContainer && s.MayHide(step.StopContainer))
}

// podWorker returns the kubelet's goroutine for the pod, if that was seen.
func podWorker(s evidence.Snapshot) (evidence.Goroutine, bool) {
	return find(s.Work, func(g evidence.Goroutine) bool { return g.In(".podWorkerLoop") && !g.Holds })
}

// syncing reports whether that is waiting in the middle of a sync.
func syncing(s evidence.Snapshot) bool {
	worker, _ := podWorker(s)
	return worker.In(").SyncPod", ").SyncTerminat")
}

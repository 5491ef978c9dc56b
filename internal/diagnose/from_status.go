package diagnose

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// FromStatus returns a cause that the API server's copy of a pod proves by itself, for those who cannot see its node.
// The copy must be trimmed as the observer's is. hookFailures has when the postStart hook of each container last failed.
func FromStatus(pod *corev1.Pod, hookFailures map[string]time.Time, now time.Time) (Cause, bool) {
	s := evidence.Snapshot{Node: &evidence.Node{Now: now}, Subject: evidence.Subject{
		Pod: evidence.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}, API: pod, Step: step.KubeletWait,
	}}
	ended := evidence.Finished(pod)
	if pod.DeletionTimestamp != nil {
		cause, ok := firstProven(only("finalizer"), s)
		cause.Evidence = nil // it speaks of the runtime
		return cause.sanitize(), ok && (ended || pod.Spec.NodeName == "")
	}
	for _, c := range s.Specs() {
		if ended || !mayBeFailing(pod, &c) {
			continue
		}
		s.Container, s.Image, s.Failure = c.Name, c.Image, evidence.Failure{}
		// The status names the hook only until the kubelet's next sync. From then on, the event of that run is the witness.
		switch reason, failed := s.WaitingReason(), hookFailures[c.Name]; {
		case reason == "PostStartHookError":
			s.Failure = evidence.Failure{Step: step.PostStartHook, Outcome: step.Error, At: now}
		case (reason == "" || reason == "CrashLoopBackOff") && !failed.IsZero() && !failed.Before(lastExit(s).StartedAt.Time):
			s.Failure = evidence.Failure{Step: step.PostStartHook, Outcome: step.Error, At: failed}
		}
		if cause, ok := firstProven(only("hook-failed", "pull-failed", "container-config-error", "crash-loop"), s); ok {
			if cause.Container = c.Name; cause.Code == "hook-failed" && s.WaitingReason() != "PostStartHookError" {
				cause.Evidence = []Fact{{Text: "the kubelet has an event FailedPostStartHook for the last run of container " + c.Name}}
			}
			return cause.sanitize(), true
		}
	}
	s.Step, s.Container = "", ""
	if pod.Status.Phase != corev1.PodRunning {
		return Cause{}, false
	}
	return ExplainReadiness(s)
}

// mayBeFailing is false for a container that runs, or has done its work.
func mayBeFailing(pod *corev1.Pod, c *corev1.Container) bool {
	state := evidence.StatusOf(pod, c.Name).State
	if state.Terminated == nil {
		return state.Waiting != nil
	}
	return state.Terminated.ExitCode != 0 || evidence.Sidecar(c) || !evidence.IsInit(pod, c.Name) && pod.Spec.RestartPolicy == corev1.RestartPolicyAlways
}

package assess

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// contradictedBy reports whether the pod's own status shows that the step is over. A crilens that has been stopped, or
// cannot reach the API server, leaves its warnings behind.
func (w warning) contradictedBy(pod *corev1.Pod) bool {
	name, began, ready := w.pod.Step, w.pod.Since, evidence.Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
	switch status := evidence.StatusOf(pod, w.pod.Container); {
	case TrueSince(pod, corev1.PodReady).After(w.written):
		return true
	case name == "":
		// Any step may be meant, but one that outlasts the containers begins after them.
		return evidence.Finished(pod) && slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
			return s.State.Terminated != nil && s.State.Terminated.FinishedAt.After(w.written)
		})
	case name == step.StopPodSandbox, name == step.VolumeTeardown, name.Is(step.Removes), name == step.KubeletWait && pod.DeletionTimestamp != nil:
		return false // these outlast the containers
	case evidence.Finished(pod):
		return true
	case !name.Is(step.Starts | step.Wait), w.pod.Cause.Code == "status-mismatch":
		return false // a probe or a stop goes on beside a Ready pod, and a mismatch says that the status is wrong
	case status.State.Running != nil:
		// While the kubelet replaces a container that it has killed, the status still has the old one as running.
		return status.State.Running.StartedAt.After(began)
	case status.Name != "":
		last := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated)
		return last != nil && last.StartedAt.After(began)
	case ready, name == step.InitContainer && TrueSince(pod, corev1.PodInitialized).After(began):
		return true
	case name == step.RunPodSandbox || name == step.VolumeSetup:
		return TrueSince(pod, corev1.PodReadyToStartContainers).After(began)
	}
	return pod.Status.Phase == corev1.PodRunning &&
		!slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.State.Running == nil })
}

// TrueSince is zero unless the pod's condition is True.
func TrueSince(pod *corev1.Pod, kind corev1.PodConditionType) time.Time {
	if c := evidence.Condition(pod, kind); c.Status == corev1.ConditionTrue {
		return c.LastTransitionTime.Time
	}
	return time.Time{}
}

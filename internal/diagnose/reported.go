package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/safetext"
	"github.com/crilens/crilens/internal/step"
)

// The causes in this file are ones that the kubelet reports by itself. They repeat its reason but not its message,
// which may quote a command or a variable.

// networkNotReady explains a pod that gets no sandbox because the runtime has no working network plugin.
func networkNotReady(s Snapshot) (Cause, bool) {
	why := s.Node.Runtime.NetworkNotReady
	if why == "" || !s.Call.IsZero() || s.Deleting || s.API == nil || s.API.Spec.HostNetwork || s.InRuntime().alive() {
		return Cause{}, false
	}
	return Cause{
		Code:     NetworkNotReady,
		Summary:  "the node's pod network is not ready",
		Advice:   "check that the network plugin's own pod runs on this node and has written its CNI configuration",
		Evidence: []Fact{{Text: "the runtime reports: " + why}},
	}, true
}

// pullFailed explains the kubelet's back-off after a pull that failed.
func pullFailed(s Snapshot) (Cause, bool) {
	reason, waiting := s.waitingFor("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName",
		"RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed")
	// That reason stays in the status while a retry is queued or under way.
	waiting = waiting && s.Pull.Phase == ""
	between := s.Step == step.PullImage && s.Call.IsZero() && s.LastError != ""
	if !waiting && !between {
		return Cause{}, false
	}
	cause := Cause{
		Code:    PullFailed,
		Summary: fmt.Sprintf("image %s could not be pulled (%s)", cmp.Or(s.Image, "of container "+s.Container), cmp.Or(reason, "ErrImagePull")),
		Advice:  "check the image's name, its pull secret and the registry; the pod's events have the kubelet's message",
	}
	if waiting {
		cause.Evidence = s.kubeletSays(reason)
	}
	if between {
		cause.Evidence = append(cause.Evidence, Fact{Text: "last error: " + s.LastError})
	}
	return cause, true
}

// containerConfigError explains a container for which the kubelet cannot put a configuration together.
func containerConfigError(s Snapshot) (Cause, bool) {
	reason, ok := s.waitingFor("CreateContainerConfigError")
	if !ok {
		return Cause{}, false
	}
	return Cause{
		Code:     ContainerConfigError,
		Summary:  fmt.Sprintf("the kubelet cannot configure container %s (%s)", s.Container, reason),
		Advice:   "most often a Secret, a ConfigMap or one of their keys is missing; the pod's events say which",
		Evidence: s.kubeletSays(reason),
	}, true
}

// BackOff is the longest that the kubelet waits before it restarts a container, or pulls an image again.
const BackOff = 5 * time.Minute

// crashLoop explains the kubelet's back-off before it restarts a container.
func crashLoop(s Snapshot) (Cause, bool) {
	if s.API == nil || s.Step != step.KubeletWait || s.Deleting {
		return Cause{}, false
	}
	status := StatusOf(s.API, s.Container)
	reason, ok := s.waitingFor("CrashLoopBackOff", "RunContainerError", "PostStartHookError")
	// Between syncs the kubelet leaves the status at the exit itself.
	if !ok && (status.State.Terminated == nil || status.RestartCount == 0) {
		return Cause{}, false
	}
	exit := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated, &corev1.ContainerStateTerminated{})
	// A kubelet that no longer tends the pod leaves the same status behind. It syncs each pod at least every 90 s.
	if !exit.FinishedAt.IsZero() && s.Node.Now.Sub(exit.FinishedAt.Time) > BackOff+2*time.Minute {
		return Cause{}, false
	}
	return Cause{
		Code: CrashLoop,
		Summary: fmt.Sprintf("container %s keeps exiting (exit code %d, %d restarts), and the kubelet is backing off",
			s.Container, exit.ExitCode, status.RestartCount),
		Advice:   fmt.Sprintf("see why it exits: kubectl logs -n %s %s -c %s --previous", s.Pod.Namespace, s.Pod.Name, s.Container),
		Evidence: s.kubeletSays(cmp.Or(reason, exit.Reason)),
	}, true
}

// waitingFor reports whether the API has the step's container waiting for one of the reasons, while no call is made.
func (s Subject) waitingFor(reasons ...string) (string, bool) {
	if reason := s.WaitingReason(); s.Call.IsZero() && !s.Deleting && slices.Contains(reasons, reason) {
		return reason, true
	}
	return "", false
}

// WaitingReason is why, by the API, the step's container waits; empty if it does not.
func (s Subject) WaitingReason() string {
	if s.API == nil {
		return ""
	}
	if waiting := StatusOf(s.API, s.Container).State.Waiting; waiting != nil {
		return waiting.Reason
	}
	return ""
}

func (s Subject) kubeletSays(reason string) []Fact {
	return []Fact{{Text: fmt.Sprintf("the kubelet has container %s as %s", s.Container, safetext.Name(reason))}}
}

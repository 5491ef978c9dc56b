package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// The causes that the kubelet reports by itself repeat its reason. Its message may quote a command or a variable, so
// they repeat only what redact.WaitingMessage recognises.

// waitingFor reports whether the API has the step's container waiting for one of the reasons, while no call is made.
func waitingFor(s evidence.Snapshot, reasons ...string) (string, bool) {
	if reason := s.WaitingReason(); s.Call.IsZero() && !s.Deleting && slices.Contains(reasons, reason) {
		return reason, true
	}
	return "", false
}

func kubeletSays(s evidence.Snapshot, reason string) []Fact {
	return []Fact{{Text: fmt.Sprintf("the kubelet has container %s as %s", s.Container, safetext.Name(reason))}}
}

// proveNetworkNotReady explains a pod that gets no sandbox because the runtime has no working network plugin.
func proveNetworkNotReady(s evidence.Snapshot) (Cause, bool) {
	why := s.Node.Runtime.NetworkNotReady
	if why == "" || !s.Call.IsZero() || s.Deleting || s.API == nil || s.API.Spec.HostNetwork || s.InRuntime().Alive() {
		return Cause{}, false
	}
	return Cause{
		Summary:  "the node's pod network is not ready",
		Advice:   "check that the network plugin's own pod runs on this node and has written its CNI configuration",
		Command:  podsOfNode(s.API),
		Evidence: []Fact{{Text: "the runtime reports: " + why}},
	}.lacking(s, networkConfig(s, waitfor.Absent)), true
}

// provePullFailed explains the kubelet's back-off after a pull that failed.
func provePullFailed(s evidence.Snapshot) (Cause, bool) {
	reason, waiting := waitingFor(s, "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName",
		"RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed")
	// That reason stays in the status while a retry is queued or under way.
	waiting = waiting && !awaitsPull(s)
	f := s.Failure
	failed := f.Step == step.PullImage && f.Outcome == step.Error &&
		(afterFailure(s, longestBackOff) && !awaitsPull(s) || justRetried(s) && len(s.Pull.Layers) == 0)
	if !waiting && !failed {
		return Cause{}, false
	}
	cause := Cause{Advice: "check the image's name and its registry" + inEvents(s), Command: podEvents(s)}
	image, why := cmp.Or(s.Pull.Image, s.Image, "of container "+s.Container), ""
	if s.Pull.Image == "" && s.API != nil && slices.ContainsFunc(s.API.Spec.Volumes, func(v corev1.Volume) bool { return v.Image != nil }) {
		image = "of container " + s.Container + " or of one of its volumes"
	}
	if waiting {
		cause.Evidence = kubeletSays(s, reason)
	}
	if failed {
		image, why = cmp.Or(f.Image, image), f.Error
		cause.Evidence = append(cause.Evidence, failureFact(s))
	}
	cause.Summary = fmt.Sprintf("image %s could not be pulled (%s)", image, cmp.Or(reason, "ErrImagePull"))
	return withError(s, cause, why), true
}

// proveContainerConfigError explains a container for which the kubelet cannot put a configuration together.
func proveContainerConfigError(s evidence.Snapshot) (Cause, bool) {
	reason, ok := waitingFor(s, "CreateContainerConfigError")
	if !ok {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("the kubelet cannot configure container %s (%s)", s.Container, reason),
		Advice:   "correct the container's spec, or what it refers to" + inEvents(s),
		Command:  podEvents(s),
		Evidence: kubeletSays(s, reason),
	}
	message := redact.WaitingMessage(evidence.StatusOf(s.API, s.Container).State.Waiting)
	if message != "" {
		cause.Summary = fmt.Sprintf("the kubelet cannot configure container %s: %s", s.Container, message)
	}
	if known, ok := errtable.Match(message); ok {
		cause = withAdvice(s, cause, known)
	}
	return cause, true
}

package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var pullFailed = Kind{Code: "pull-failed", Traits: Silent, Prove: provePullFailed}

// provePullFailed explains the kubelet's back-off after a pull that failed.
func provePullFailed(s evidence.Snapshot) (Cause, bool) {
	reason, waiting := waitingFor(s, "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName",
		"RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed")
	// That reason stays in the status while a retry is queued or under way.
	waiting = waiting && !awaitsPull(s)
	f := s.Failure
	failed := f.Step == step.PullImage && f.Outcome == step.Error && afterFailure(s, longestBackOff) && !awaitsPull(s)
	if !waiting && !failed {
		return Cause{}, false
	}
	cause := Cause{Advice: "read the kubelet's whole message in the pod's events", Command: podEvents(s)}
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

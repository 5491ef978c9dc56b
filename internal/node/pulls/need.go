package pulls

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// A need is an image that the kubelet ensures before it creates a pod's next container.
type need struct {
	image string
	// always is set when the kubelet pulls the image even if the node has it, and lacking when the node has not.
	always, lacking bool
	// optional is set for a volume that the container does not mount. The kubelet waits for its pull, but goes on if
	// that fails.
	optional bool
}

// needsOf lists the images in the kubelet's order: those of all the pod's image volumes, and then the container's.
func needsOf(s evidence.Subject) []need {
	if s.Image == "" {
		return nil
	}
	container := evidence.SpecOf(s.API, s.Container)
	var needs []need
	add := func(image string, policy corev1.PullPolicy, optional bool) {
		if policy != corev1.PullNever {
			needs = append(needs, need{image: image, always: policy == corev1.PullAlways, optional: optional})
		}
	}
	// Between two attempts of a call that was seen, the image is known.
	if s.API != nil && (s.Step != step.PullImage || s.MayHide(step.PullImage)) {
		for _, v := range s.API.Spec.Volumes {
			if v.Image != nil {
				add(v.Image.Reference, v.Image.PullPolicy, !evidence.Uses(container, v.Name))
			}
		}
	}
	add(s.Image, container.ImagePullPolicy, false)
	return needs
}

// pickImage picks the need that the pod waits for, and reports whether it has any that takes a pull.
func (w *waiter) pickImage(transfers []*transfer) bool {
	unmet := slices.DeleteFunc(slices.Clone(w.needs), func(n need) bool { return !n.lacking && !n.always })
	if w.kind == maybeInCall && len(unmet) > 1 {
		// The kubelet does not get past an image that it lacks unless that pull fails, so a transfer of a later one
		// is another pod's.
		for _, n := range unmet {
			if n.underWay(w, transfers) {
				w.image, w.lacking = n.image, n.lacking
				return true
			}
			if n.lacking && !n.optional && !w.retry {
				break
			}
		}
	}
	if w.retry {
		unmet = slices.DeleteFunc(unmet, func(n need) bool { return n.optional })
	}
	if len(unmet) == 0 {
		return false
	}
	// Nothing shows whether an image that the node has was already pulled again.
	first := unmet[0]
	w.image, w.lacking = first.image, first.lacking
	w.ambiguous = !first.lacking && slices.ContainsFunc(unmet, func(n need) bool { return n.image != first.image })
	return true
}

// underWay reports whether a transfer that can be w's is known to be of the image's repository.
func (n need) underWay(w *waiter, transfers []*transfer) bool {
	source := sourceOf(n.image)
	return slices.ContainsFunc(transfers, func(t *transfer) bool {
		return len(t.repositories) > 0 && !t.Since.Before(w.since) && source.fits(t)
	})
}

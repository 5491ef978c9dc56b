package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// proveVolumeOwnership explains the wait in which the kubelet changes the group of every file of a volume.
func proveVolumeOwnership(seen evidence.Snapshot) (Cause, bool) {
	if len(seen.Volumes.Walks) == 0 {
		return Cause{}, false
	}
	// Volumes are walked at the same time, so the pod waits for the longest.
	w := slices.MaxFunc(seen.Volumes.Walks, func(a, b evidence.OwnershipWalk) int { return cmp.Compare(a.Left, b.Left) })
	percent := min(int64(w.Share*100), 99)
	progress := &Progress{Phase: "changing ownership", Done: percent, Total: 100, Unit: "percent"}
	summary := fmt.Sprintf("the kubelet is applying fsGroup %d to every file of %s: about %d%% done", w.Group, volumeTitle(w.Volume), percent)
	switch {
	case w.Idle >= stallAfter:
		summary += ", no progress for " + safetext.Duration(w.Idle)
	case w.Left > 0:
		left := max(w.Left.Round(time.Second), time.Second)
		summary, progress.ETASeconds = summary+", "+safetext.Duration(left)+" left", left.Seconds()
	}

	path := safetext.Message(w.Path)
	reached := "the kubelet is listing its files"
	if w.At != "" {
		reached = fmt.Sprintf("files up to %s have been given group %d", safetext.Name(w.At), w.Group)
	}
	return Cause{
		Summary:  summary,
		Advice:   ownershipAdvice(seen.API),
		Evidence: []Fact{{Text: reached, PID: seen.Node.Kubelet.PID}, {Text: "the volume is at " + path, Path: path}},
		Progress: progress,
		Step:     step.VolumeSetup,
		Since:    seen.Volumes.Began,
	}, true
}

func ownershipAdvice(pod *corev1.Pod) string {
	if pod != nil && pod.Spec.SecurityContext != nil {
		if policy := pod.Spec.SecurityContext.FSGroupChangePolicy; policy != nil && *policy == corev1.FSGroupChangeOnRootMismatch {
			return "let it finish, as no command speeds it up; with fsGroupChangePolicy: OnRootMismatch the next start skips this, unless fsGroup or the volume's top folder changes"
		}
	}
	return "let it finish, as no command speeds it up, and set fsGroupChangePolicy: OnRootMismatch in the pod's securityContext so that the next start skips this"
}

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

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

	return Cause{
		Summary:  summary,
		Advice:   "let it finish, as no command speeds it up; with fsGroupChangePolicy: OnRootMismatch in the pod's securityContext the next start skips this, unless fsGroup or the volume's top folder changes",
		Evidence: volumeFacts([]evidence.Volume{w.Volume}),
		Progress: progress,
		Step:     step.VolumeSetup,
		Since:    seen.Volumes.Began,
	}, true
}

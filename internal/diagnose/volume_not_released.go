package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// proveVolumeNotReleased explains a deleted pod of which nothing runs: the kubelet keeps it until every volume is gone.
func proveVolumeNotReleased(seen evidence.Snapshot) (Cause, bool) {
	volumes := unreleased(seen)
	if len(volumes) == 0 {
		return Cause{}, false
	}
	v := volumes[max(0, slices.IndexFunc(volumes, func(v evidence.Volume) bool { return v.Path == seen.Busy.Path }))]
	c := Cause{Evidence: volumeFacts(volumes), Volume: v.Name, Step: step.VolumeTeardown}
	var problem string
	switch v.State {
	case evidence.VolumeEmptying:
		problem = "is still being emptied"
		c.Advice = "wait, as no command speeds it up; the kubelet deletes its files one by one, and the pod goes when the last has"
	case evidence.VolumeMounted:
		problem = "is still mounted"
		c.Advice = "ask the node's operator to check the volume's storage and driver; a forced deletion does not unmount it"
		c.adviseOperator(seen, "check the volume's storage and driver", evidence.KubeletLog)
	default:
		problem = "has not been removed from the node"
		c.Advice = "ask the node's operator why the kubelet cannot remove the volume"
		c.adviseOperator(seen, strings.TrimSpace("check the volume's driver "+safetext.Name(v.CSI.Driver)), evidence.KubeletLog)
	}
	c.Summary = volumeTitle(v) + " " + problem + moreVolumes(volumes)
	return c.whyNot(seen), true
}

// unreleased returns the volumes that hold up the deletion: those that are mounted, then being emptied, then the rest.
func unreleased(s evidence.Snapshot) []evidence.Volume {
	if !unmounting(s) {
		return nil
	}
	in := func(state evidence.VolumeState) []evidence.Volume {
		return slices.DeleteFunc(slices.Clone(s.Volumes.Unreleased), func(v evidence.Volume) bool { return v.State != state })
	}
	busy := slices.Concat(in(evidence.VolumeMounted), in(evidence.VolumeEmptying))
	// The kubelet's last act is to delete the pod with no grace period. A directory that is left then holds nothing up.
	if s.API != nil && evidence.Finished(s.API) && evidence.HeldByFinalizer(s.API) {
		return busy
	}
	return append(busy, in(evidence.VolumeUnmounted)...)
}

// unmounting reports whether the kubelet has come to the pod's volumes. It first stops the pod, then has the drivers of
// its resource claims release their devices, and then gives it its final phase. Until then every volume stays mounted,
// and holds nothing up. That phase is not seen after a forced deletion, so the work on the volumes counts too.
func unmounting(s evidence.Snapshot) bool {
	if s.API != nil && evidence.Finished(s.API) {
		return true
	}
	// Where calls cannot be seen, one may hang that has left no sandbox yet.
	if s.API != nil && s.MayHide(step.RunPodSandbox) {
		return false
	}
	return s.Volumes.SomeRemoved || mountHelper(s) != nil ||
		slices.ContainsFunc(s.Volumes.Unreleased, func(v evidence.Volume) bool { return v.State == evidence.VolumeEmptying })
}

// withBusy names what holds a mount, for a cause that says only what fails or stands still because of that.
func (c Cause) withBusy(s evidence.Snapshot) Cause {
	busy := s.Busy
	if len(busy.Holders) == 0 || !c.Is(Symptom) && !slices.Contains([]Code{"volume-not-released", "runtime-blocked", "kubelet-blocked"}, c.Code) {
		return c
	}
	c.Advice, c.Culprit = "ask the node's operator to free that mount; a forced deletion leaves it behind", ""
	if holder := busy.Holders[0]; busy.Copy != "" {
		c.Summary += "; a copy of the mount is left elsewhere on the node"
		c.OperatorAdvice = fmt.Sprintf("unmount the copy, in the mount namespace of process %d, and the next try succeeds; first see it", holder.PID)
		c.Command = command("grep", "-F", busy.Copy, fmt.Sprintf("/proc/%d/mountinfo", holder.PID))
		c.Evidence = slices.Insert(c.Evidence, 0, Fact{Text: fmt.Sprintf("the copy is at %s, in the mount namespace of %s", busy.Copy, holder), PID: holder.PID, Path: busy.Copy})
		return c
	}
	var pids []int
	for i, holder := range busy.Holders {
		pids = append(pids, holder.PID)
		c.Evidence = slices.Insert(c.Evidence, i, Fact{Text: fmt.Sprintf("%s has a file or its working directory in %s", holder, busy.Path), PID: holder.PID, Path: busy.Path})
	}
	c.Summary += "; the mount is busy, as a process on the node is using it"
	c.OperatorAdvice, c.Command = "make the process leave the mount or end it, and the next try succeeds; first see what it is", showPIDs(pids...)
	return c
}

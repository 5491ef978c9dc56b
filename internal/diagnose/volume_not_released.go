package diagnose

import "github.com/crilens/crilens/internal/step"

// unreleasedVolume explains a deleted pod of which nothing runs: the kubelet keeps it until every volume is gone.
func unreleasedVolume(seen Snapshot) (Cause, bool) {
	volumes := seen.Volumes.Unreleased
	if len(volumes) == 0 {
		return Cause{}, false
	}
	v := volumes[0]
	c := Cause{Code: VolumeNotReleased, Evidence: append(volumeFacts(volumes), seen.mountHelpers()...), Step: step.VolumeTeardown}
	var problem string
	switch v.State {
	case VolumeEmptying:
		problem = "is still being emptied"
		c.Advice = "wait; the kubelet deletes its files one by one, and the pod goes when the last has"
	case VolumeMounted:
		problem = "is still mounted"
		c.Advice = "ask the node's operator to check the volume's storage and driver; a forced deletion does not unmount it"
		c.OperatorAdvice = "look for UnmountVolume in the kubelet's log, for a hung umount, and for a process that keeps the mount busy"
	default:
		problem = "has not been removed from the node"
		c.Advice = "ask the node's operator why the kubelet cannot remove the volume"
		c.OperatorAdvice = "look for UnmountVolume in the kubelet's log, and check the volume's driver"
	}
	c.Summary = v.title() + " " + problem + moreVolumes(volumes)
	return c, true
}

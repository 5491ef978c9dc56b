package diagnose

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// The functions in this file say whether a step can be waiting for a process or a container at all.

const (
	hangsAfter = evidence.HangsAfter
	// ProvenWithin is how long an attempt may run before the inspections have shown what holds it up.
	ProvenWithin = 5 * time.Second
	// reprovenWithin is how long two inspections can take to come round to a step that has long been stuck.
	reprovenWithin = 12 * time.Second
)

// starvedFor is how long a process that lacks only a processor is given to get on.
const starvedFor = 10 * time.Second

// standsStill reports whether a process and its descendants have lasted long enough to be called hung. While one of
// them is runnable they are getting on, as on a busy node, unless that has gone on for so long that it must be a spin.
func standsStill(s evidence.Snapshot, tree ...evidence.Process) bool {
	age := cmp.Or(s.Host.At, s.Node.Now).Sub(tree[0].Started)
	return age >= 3*starvedFor || age >= hangsAfter && !slices.ContainsFunc(tree, evidence.Process.Runnable)
}

// needsRuntime reports whether the step can be waiting for the pod's shim or its OCI runtime.
func needsRuntime(s evidence.Snapshot) bool {
	return !s.Step.Is(step.NoTask) || s.MayHide(step.StartContainer, step.StopContainer)
}

// containerOf names, for a sentence, the container that a process is in.
func containerOf(s evidence.Snapshot, p evidence.Process) string {
	if name := s.ContainerName(p.ContainerID); name != "" {
		return "container " + name
	}
	return "the pod's sandbox"
}

// stopStep is the step of a pod that cannot stop, for a cause that has no call to go by.
func stopStep(s evidence.Snapshot, p evidence.Process) step.Name {
	switch {
	case !s.Stopping():
		return ""
	case s.ContainerName(p.ContainerID) == "":
		return step.StopPodSandbox
	}
	return step.StopContainer
}

// blockedStep says whether the step can be waiting for a thread of the runtime or the kubelet, and which step that is.
func blockedStep(s evidence.Snapshot, b evidence.BlockedThread) (step.Name, bool) {
	switch {
	case b.Role == evidence.AsKubelet && s.Deleting:
		return step.VolumeTeardown, s.MayBeIn(step.VolumeSetup, step.VolumeTeardown)
	case b.Role == evidence.AsKubelet:
		return step.VolumeSetup, s.MayBeIn(step.VolumeSetup, step.VolumeTeardown)
	case b.Volume != "":
		return step.CreateContainer, s.MayBeIn(step.CreateContainer, step.StartContainer)
	}
	return "", needsRuntime(s)
}

// processStep is blockedStep for one of the pod's own processes.
func processStep(s evidence.Snapshot, p evidence.Process) (step.Name, bool) {
	switch p.Role {
	case evidence.InContainer:
		return stopStep(s, p), s.Awaits(p)
	case evidence.AsMounter:
		return blockedStep(s, evidence.BlockedThread{Role: evidence.AsKubelet})
	case evidence.AsCNIPlugin:
		return "", s.MayBeIn(step.RunPodSandbox, step.StopPodSandbox, step.RemovePodSandbox)
	case evidence.AsOCIRuntime:
		return ociStep(s, p), needsRuntime(s) && waitsForOCI(s, p)
	default:
		return "", needsRuntime(s)
	}
}

// find returns the first element that fits, or else a zero one.
func find[T any](list []T, fits func(T) bool) (first T, found bool) {
	if i := slices.IndexFunc(list, fits); i >= 0 {
		return list[i], true
	}
	return first, false
}

// filter returns the elements that fit, and leaves the list as it is.
func filter[T any](list []T, fits func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(list), func(element T) bool { return !fits(element) })
}

package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// manyFiles is how many different files the samples must have caught; they catch a small share of those visited.
const manyFiles = 8

// proveRuntimeFileWalk explains a call in which the runtime visits every file of a volume: to copy what the image has
// there, to relabel it for SELinux, or to delete it.
func proveRuntimeFileWalk(s evidence.Snapshot) (Cause, bool) {
	w := s.Host.Walk
	if w == nil || w.Files < manyFiles || s.Node.Now.Sub(w.Since) < hangsAfter/2 ||
		!s.MayBeIn(step.CreateContainer, step.StartContainer, step.RemoveContainer, step.RemovePodSandbox) {
		return Cause{}, false
	}
	cause := Cause{Evidence: []Fact{walkFact(*w)}, Step: step.CreateContainer, Since: w.Since}
	switch {
	case w.Volume != "":
		cause.Summary = "the runtime is going through every file of volume " + w.Volume + ", as it does to relabel it for SELinux"
		cause.Advice = "wait, as no command speeds it up; to skip this next time, have the volume mounted with its label (seLinuxChangePolicy: MountOption)"
	case s.Step == step.RemoveContainer || s.Step == step.RemovePodSandbox:
		cause.Summary = "the runtime is deleting the many files of a VOLUME that the image declares"
		cause.Advice = "wait, as no command speeds it up; to skip this next time, mount a volume of the pod at that path"
		cause.Step = s.Step
	default:
		cause.Summary = "the runtime is copying the many files of a VOLUME that the image declares"
		cause.Advice = "wait, as no command speeds it up; to skip this next time, drop VOLUME from the image or mount a volume of the pod at that path"
	}
	return cause, true
}

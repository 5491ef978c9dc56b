package diagnose

import (
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// proveNodeExhausted needs a resource that is measured as used up, and a step that is held up for want of it.
func proveNodeExhausted(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	switch {
	case s.Step == "":
		return nodeLacks(s)
	case f.Outcome == step.Error && (s.Step == f.Step && !outlivesFailure(s) || afterFailure(s, longestBackOff)):
		if cause, ok := lacks(s, f.Step, string(f.Step)+" fails", func(r evidence.Resource) bool { return f.HintsAt(r.Kind) }); ok {
			cause.Evidence = append(cause.Evidence, failureFact(s))
			return cause, true
		}
	case f.Error == "":
		// Only the pod's status tells of these failures.
		if reason, ok := waitingFor(s, "ErrImagePull", "ImagePullBackOff"); ok && !awaitsPull(s) {
			return lacks(s, step.PullImage, "no image can be pulled ("+reason+")", onFilesystem)
		}
		if reason, ok := waitingFor(s, "CreateContainerError"); ok {
			return lacks(s, step.CreateContainer, "no container can be made ("+reason+")", onFilesystem)
		}
	}
	return exitNotRecorded(s)
}

// exitNotRecorded explains a stop that gives no error: containerd tries to write down the exit until it can.
func exitNotRecorded(s evidence.Snapshot) (Cause, bool) {
	if !s.Stopping() || s.Age() < hangsAfter || s.Host.At.IsZero() || s.Host.Omitted > 0 || s.Node.Host.Blind != "" {
		return Cause{}, false
	}
	for _, c := range s.InRuntime().Containers {
		if c.State != evidence.Running || !s.Concerns(c.ID) || slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
			return p.Role == evidence.InContainer && p.ContainerID == c.ID
		}) {
			continue
		}
		cause, ok := lacks(s, step.StopContainer, "container "+c.Name+" has exited, but the runtime cannot record that", func(r evidence.Resource) bool {
			return slices.Contains(r.Scopes, evidence.RuntimeRoot)
		})
		cause.Step = step.StopContainer
		cause.Evidence = append(cause.Evidence, Fact{Text: "the runtime lists container " + c.Name + " as running, but it has no process"})
		return cause, ok
	}
	return Cause{}, false
}

// proveExhaustedBeforeSandbox has no error to go by, and so yields to whatever else the pod is seen to wait for.
func proveExhaustedBeforeSandbox(s evidence.Snapshot) (Cause, bool) {
	// Where the call is hidden, this cause gives the wait its name, and must hold under that name too.
	inferred := s.Step.Is(step.Assumed) || s.Step == step.RunPodSandbox && s.MayHide(s.Step)
	if !s.LacksSandbox() || !inferred || s.Failure.Error != "" || s.Age() < ProvenWithin {
		return Cause{}, false
	}
	always := func(evidence.Resource) bool { return true }
	if cause, ok := lacks(s, step.VolumeSetup, "the kubelet cannot make the pod's folders", always); ok || !s.MayHide(step.RunPodSandbox) {
		return cause, ok
	}
	cause, ok := lacks(s, step.RunPodSandbox, "no sandbox can be made", always)
	cause.Step = step.RunPodSandbox
	return cause, ok
}

// lacks blames the first resource that is used up, that the step needs, and that fits what else is known.
func lacks(s evidence.Snapshot, name step.Name, effect string, fits func(evidence.Resource) bool) (Cause, bool) {
	for _, r := range s.Node.Resources {
		if usedUp(r) && needs(s, name, r) && fits(r) {
			cause := shortageOf(s, r)
			cause.Summary = effect + ": " + cause.Summary
			return cause, true
		}
	}
	return Cause{}, false
}

// nodeLacks tells of all that is used up, and advises on the first.
func nodeLacks(s evidence.Snapshot) (Cause, bool) {
	var all Cause
	for _, r := range s.Node.Resources {
		if !usedUp(r) {
			continue
		}
		if cause := shortageOf(s, r); all.Summary == "" {
			all = cause
		} else {
			all.Summary, all.Evidence = all.Summary+"; "+cause.Summary, append(all.Evidence, cause.Evidence...)
		}
	}
	return all, all.Summary != ""
}

// usedUp allows for the little that a failed attempt gives back.
func usedUp(r evidence.Resource) bool {
	left := r.Total - r.Used
	switch r.Kind {
	case evidence.Space:
		// Root may use the reserve, but for the 2%, up to 16 MiB, that ext4 keeps even from root.
		return left-r.Reserved <= min(1<<20, r.Total/100) && left <= min(32<<20, r.Total/40)
	case evidence.Inodes, evidence.PIDs, evidence.Descriptors:
		return left < 16
	case evidence.InotifyInstances, evidence.InotifyWatches:
		return left < 2
	}
	return left <= 0
}

func onFilesystem(r evidence.Resource) bool {
	return r.Kind == evidence.Space || r.Kind == evidence.Inodes
}

// writesTo has the filesystems that each step cannot do without.
var writesTo = map[step.Name][]evidence.Scope{
	step.VolumeSetup:      {evidence.KubeletRoot},
	step.RunPodSandbox:    {evidence.RuntimeRoot, evidence.RuntimeState},
	step.PullImage:        {evidence.RuntimeRoot},
	step.CreateContainer:  {evidence.RuntimeRoot, evidence.RuntimeState},
	step.StartContainer:   {evidence.RuntimeRoot, evidence.RuntimeState, evidence.PodLogs},
	step.StopContainer:    {evidence.RuntimeRoot, evidence.RuntimeState},
	step.StopPodSandbox:   {evidence.RuntimeRoot, evidence.RuntimeState},
	step.RemoveContainer:  {evidence.RuntimeRoot},
	step.RemovePodSandbox: {evidence.RuntimeRoot},
}

func needs(s evidence.Snapshot, name step.Name, r evidence.Resource) bool {
	startsTask := name == step.RunPodSandbox || name == step.StartContainer
	switch {
	case onFilesystem(r):
		return slices.ContainsFunc(writesTo[name], func(scope evidence.Scope) bool { return slices.Contains(r.Scopes, scope) })
	case r.Kind == evidence.Addresses:
		return name == step.RunPodSandbox && (s.API == nil || !s.API.Spec.HostNetwork)
	case r.Kind == evidence.InotifyInstances, r.Kind == evidence.InotifyWatches, r.Scopes[0] == evidence.OfPods:
		return startsTask
	case r.Kind == evidence.PIDs:
		return startsTask || name.Is(step.Stops) && !name.Is(step.Hook)
	}
	return name.Is(step.Starts|step.Stops|step.Removes) && !name.Is(step.Hook)
}

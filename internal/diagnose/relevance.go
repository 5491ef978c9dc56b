package diagnose

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// The functions in this file say what a step can be waiting for, and how far the kubelet has come with the pod.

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
// them is runnable they are getting on, as on a busy node, unless they have had the CPU for so long that it must be a spin.
func standsStill(s evidence.Snapshot, tree ...evidence.Process) bool {
	age := cmp.Or(s.Host.At, s.Node.Now).Sub(tree[0].Started)
	lasted := age >= 3*starvedFor || age >= hangsAfter && !slices.ContainsFunc(tree, evidence.Process.Runnable)
	return lasted && !shareOf(tree...).short()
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

// unadmitted reports whether the kubelet has done nothing for a pod: it has no start time, no directory and no sandbox.
func unadmitted(s evidence.Snapshot) bool {
	return s.Step.Is(step.Assumed) && s.API != nil && s.API.Status.StartTime == nil && !s.Deleting &&
		s.Volumes.Began.IsZero() && len(s.InRuntime().Sandboxes) == 0
}

// stopNotBegun reports whether a deleted pod still runs, and no call to stop it is seen. Where calls are hidden, one
// may be in flight all the same. A preStop hook that makes no call is only inferred from the deletion.
func stopNotBegun(s evidence.Snapshot) bool {
	return s.Deleting && s.Call.IsZero() && s.Failure.Step == "" && s.Pull.Phase == "" && s.InRuntime().Alive() &&
		(s.Step.Is(step.Assumed) || s.Step == step.PreStopHook || s.Step == step.StopContainer && s.MayHide(step.StopContainer))
}

// podWorker returns the kubelet's goroutine for the pod, if that was seen.
func podWorker(s evidence.Snapshot) (evidence.Goroutine, bool) {
	return find(s.Work, func(g evidence.Goroutine) bool { return g.In(".podWorkerLoop") && !g.Holds })
}

// syncing reports whether that is waiting in the middle of a sync.
func syncing(s evidence.Snapshot) bool {
	worker, _ := podWorker(s)
	return worker.In(").SyncPod", ").SyncTerminat")
}

// The functions below witness what the kubelet does with a container while no call shows it.

// Stages returns the stages that this inspection shows of the pod's running containers.
func Stages(s evidence.Snapshot) evidence.Stages {
	stages := evidence.Stages{}
	for _, spec := range s.Specs() {
		if id, stage := stageSeen(s, spec.Name); stage != evidence.StageUnseen {
			stages[id] = stage
		}
	}
	return stages
}

func stageSeen(s evidence.Snapshot, container string) (id string, stage evidence.Stage) {
	c, _ := s.InRuntime().Latest(container)
	switch {
	case c.State != evidence.Running:
		return c.ID, evidence.StageUnseen
	case s.Stages[c.ID] == evidence.Signalled:
		return c.ID, evidence.Signalled
	}
	return c.ID, cmp.Or(stageByStacks(s, c), stageByProcesses(s, c))
}

// stageByStacks goes by the pod's worker, which runs a postStart hook itself, and has a goroutine stop each container.
func stageByStacks(s evidence.Snapshot, c evidence.Container) evidence.Stage {
	const inPreStop = ").executePreStopHook"
	worker, seen := podWorker(s)
	work := goroutines(s.Work)
	i := slices.IndexFunc(work, func(g evidence.Goroutine) bool { return g.Container == c.ID })
	if worker.In(").SyncTerminating") || i >= 0 {
		switch {
		case i < 0 && (work.in(inPreStop) || !work.in(").killContainer")):
			return evidence.StageUnseen
		case i >= 0 && work[i].In(inPreStop):
			return evidence.InPreStop
		case i >= 0 && criCall(work[i]) == step.StopContainer:
			return evidence.Signalled
		}
		return evidence.PastPreStop
	}
	all := s.InRuntime().Containers
	newest := all[len(all)-1].ID == c.ID
	switch {
	case newest && worker.In("lifecycle.(*handlerRunner)."):
		return evidence.InPostStart
	case !seen, newest && (criCall(worker) == step.StartContainer || worker.Wait == "syscall"): // it is yet to come to the hook
		return evidence.StageUnseen
	case s.Deleting:
		return evidence.StopNotBegun
	}
	return evidence.PastPostStart
}

// stageByProcesses looks for the process of an exec hook. An exec probe's is younger, and somebody's shell older.
func stageByProcesses(s evidence.Snapshot, c evidence.Container) evidence.Stage {
	hooks := evidence.HooksOf(evidence.SpecOf(s.API, c.Name))
	hook, began, in, past := hooks.PostStart, c.Created, evidence.InPostStart, evidence.PastPostStart
	if evidence.StatusOf(s.API, c.Name).State.Running != nil {
		if s.API.DeletionTimestamp == nil || s.API.DeletionGracePeriodSeconds == nil {
			return evidence.StageUnseen
		}
		began = s.API.DeletionTimestamp.Add(-evidence.DeletionGrace(s.API))
		hook, in, past = hooks.PreStop, evidence.InPreStop, evidence.PastPreStop
	}
	if hook == nil || hook.Exec == nil || s.Host.At.Sub(s.Since) < hangsAfter {
		return evidence.StageUnseen
	}
	stage, unsure := evidence.StageUnseen, s.Host.Omitted > 0
	for _, p := range s.Host.Processes {
		switch exec := p.Head && !p.Main || p.HoldsExecOutput; {
		case p.ContainerID != c.ID:
		case !exec || p.Started.Before(began.Add(-time.Second)): // a process's start is known only to a tick of the clock
			stage = past
		case s.Host.At.Sub(p.Started) >= hangsAfter:
			return in
		default:
			unsure = true
		}
	}
	if unsure {
		return evidence.StageUnseen
	}
	return stage
}

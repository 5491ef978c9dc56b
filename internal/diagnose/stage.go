package diagnose

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// The functions in this file witness what the kubelet does with a container while no call shows it.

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

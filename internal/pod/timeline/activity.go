package timeline

import (
	"cmp"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// Observe takes in what an inspection showed the pod to be doing, which may show a wait to be another step than was
// assumed. The clock must be running.
func (t *Timeline) Observe(c *Clock, seen evidence.Activity, now time.Time) {
	first, was := !c.observed, c.Expected()
	c.observed, c.expected, c.stalled, c.faulted, c.guessed = true, seen.Expected, seen.Stalled, false, seen.Guessed
	c.apiUnavailable = c.IsWait() && !seen.Explained && c.Pod.API != nil && !t.sources.API
	if was || c.Expected() || c.apiUnavailable {
		c.budgetStartsAt = now
	}
	for _, other := range c.Pod.clocks {
		// A call that has failed once may not be made again, so it is the wait after it that is inspected.
		if seen.Faulted && (other == c || c.IsWait() && other.Step == seen.Step && other.Failed != nil) {
			other.faulted, other.faultedUntil = true, now
		}
	}
	if t.noteStages(c.Pod, seen.Stages, now); !c.Running() {
		return
	}
	// Where calls are seen, a call is a step only if it was.
	possible := seen.Step == "" || seen.Step.Is(step.Wait|step.Hook) || t.hides(seen.Step)
	if s := c.Pod.wait; s != nil && s.Clock == c && s.basis.name.Is(step.Assumed) && possible {
		t.refineWait(s, seen, first, now)
	}
}

// noteStages corrects the hook that the pod was assumed to be in. If no inspection saw it in that hook, the time goes
// to the wait that it is in instead.
func (t *Timeline) noteStages(p *Pod, stages evidence.Stages, now time.Time) {
	assumed, witnessed := p.wait, false
	for _, c := range p.containers {
		stage := stages[c.id]
		if stage == evidence.StageUnseen {
			continue
		}
		if assumed != nil && assumed.Container == c.name {
			witnessed = c.stage == evidence.InPostStart || c.stage == evidence.InPreStop
		}
		if stage == evidence.StopNotBegun || c.stage == evidence.InPostStart && stage != c.stage {
			p.startEnded = now
		}
		c.stage = stage
	}
	if assumed != nil && assumed.Name.Is(step.Hook) && !witnessed && t.waitOf(p, now) != assumed.basis {
		t.withdrawWait(assumed, now)
	}
	if len(stages) > 0 {
		t.reconcile(p, now)
	}
}

// withdrawWait removes a wait that the pod was never in, and gives its time to the wait that it is in.
func (t *Timeline) withdrawWait(s *Step, now time.Time) {
	p := s.Pod
	t.endWait(p, s.Start)
	t.stopClock(s.Clock, s.Start)
	if t.reconcile(p, now); p.wait != nil && p.wait.Clock != nil && p.wait.Start.After(s.Start) {
		p.wait.Start, p.wait.StartUnknown = s.Start, s.StartUnknown
		if c := p.wait.Clock; c.Since.After(s.Start) {
			c.Since, c.StartUnknown, c.Noticed = s.Start, s.StartUnknown, s.Clock.Noticed
		}
	}
}

func (p *Pod) stages() (stages evidence.Stages) {
	for _, c := range p.containers {
		if c.stage != evidence.StageUnseen {
			if stages == nil {
				stages = evidence.Stages{}
			}
			stages[c.id] = c.stage
		}
	}
	return stages
}

// refineWait renames an assumed wait. A name that came from an inspection changes only if two in a row disagree.
func (t *Timeline) refineWait(s *Step, seen evidence.Activity, first bool, now time.Time) {
	p, c := s.Pod, s.Clock
	if t.hides(seen.Step) && !seen.Since.IsZero() && seen.Since.Before(now) {
		c.Since, c.StartUnknown = seen.Since, true
		if s.Phase == nil || len(s.Phase.Steps) == 1 && len(p.Phases) == 1 {
			s.Start, s.StartUnknown = seen.Since, true
		}
	}
	switch name := cmp.Or(seen.Step, step.KubeletWait); {
	case p.forceDeleted && name == step.KubeletWait && s.basis.stage == volumesLeft:
		p.forceDeleted = false
		t.reconcile(p, now)
	case name == s.Name:
		c.contradicted = false
	case first || s.Name == step.KubeletWait:
		s.rename(name)
	case !c.contradicted:
		c.contradicted = true
	default:
		// One wait has given way to another, with no call between them.
		basis := s.basis
		t.endWait(p, now)
		t.stopClock(c, now)
		t.beginWait(p, basis, now)
		p.wait.rename(name)
	}
}

func (s *Step) rename(name step.Name) {
	s.Name = name
	if s.Clock != nil {
		s.Clock.Step = name
	}
}

package timeline

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
)

const (
	// A clock that is not retried for this long, the kubelet's longest back-off and some, is dropped.
	retryLimit = 6 * time.Minute
	// hookMargin lets a preStop hook be reported just before the kubelet abandons it and moves on.
	hookMargin = 500 * time.Millisecond
)

// Clock times one step of one pod or container, over all its attempts, until it succeeds or no longer matters.
type Clock struct {
	ID        step.ID
	Pod       *Pod
	Step      step.Name
	Container string

	Since        time.Time
	StartUnknown bool
	// Noticed is when this observer first knew of the step.
	Noticed  time.Time
	Attempts int
	// Open has the attempts that are going on, oldest first. There are several only when a caller overlaps them.
	Open []*Step
	// Last is the attempt that began last, and Failed the latest that failed.
	Last, Failed *Step
	// Abandoned is the latest attempt that was cut or given up.
	Abandoned *Step

	// repeats counts the latest attempts that failed alike, of which the first began at failingSince.
	repeats      int
	failingSince time.Time
	// pullErrors are those of the latest calls that came one right after another. The kubelet makes one for each login.
	pullErrors []string
	// between is the time from the end of each attempt to the start of the next.
	between time.Duration
	// uncountedTime is the time of those attempts that no longer count.
	uncountedTime time.Duration
	// budgetStartsAt is the last time at which a wait was still expected. Its budget counts from then.
	budgetStartsAt time.Time
	// observed is set once the step has been inspected, and expected while the inspection finds a normal wait.
	observed, expected bool
	// stalled is set while the step's progress stands still, and faulted while a fault is proven to hold it up.
	stalled, faulted bool
	// faultedUntil is when a fault was last proven.
	faultedUntil time.Time
	// apiUnavailable is set for a wait with no cause while the API server is unreachable: the pod's copy may just be
	// stale.
	apiUnavailable bool
	// guessed is set for a wait that may be no step at all.
	guessed bool
	// missed is set if calls were missed since the last attempt. One of them may have been a retry that succeeded.
	missed bool
	// contradicted is set when one inspection has shown a wait to be another step.
	contradicted bool
}

// Running is false once the step is over for good.
func (c *Clock) Running() bool { return slices.Contains(c.Pod.clocks, c) }

// IsWait reports whether the step is a wait between calls.
func (c *Clock) IsWait() bool { return c.Last.Call == nil }

// Live reports whether the step is going on, or being retried. A wait counts only when no call explains it.
func (c *Clock) Live(now time.Time) bool {
	if !c.IsWait() {
		retried := (c.repeats > 1 || c.Abandoned != nil || c.faulted) && !c.missed
		return len(c.Open) > 0 || retried && now.Sub(c.Last.End) < evidence.RetryWindow
	}
	if len(c.Open) == 0 {
		return false
	}
	return c.Step == step.PreStopHook || !slices.ContainsFunc(c.Pod.clocks, func(other *Clock) bool {
		return !other.IsWait() && other.Step.Is(step.Lifecycle) && other.Live(now)
	})
}

// Budget is how long the step may take, with any time that was granted; ok is false if it has none.
func (c *Clock) Budget() (budget time.Duration, ok bool) {
	if c.Last.Call != nil && c.Step == step.ExecSync && c.Last.Granted == 0 {
		return 0, false // somebody's own command, with no time limit
	}
	budget, ok = c.Pod.Policy().Budget(string(c.Step))
	switch {
	case c.Step != step.PreStopHook || budget > 0:
		return budget + c.Last.Granted, ok
	case c.Last.Granted > 0: // a sleep always ends, if only with the grace period
		return max(c.Pod.grace(), c.Last.Granted) + 5*time.Second, ok
	case c.IsWait():
		return max(c.Pod.grace()-hookMargin, time.Second), ok
	}
	return max(c.Pod.grace(), time.Second), ok
}

// Ran is how long the step itself has taken. The time between two attempts is back-off, or belongs to other steps.
func (c *Clock) Ran(now time.Time) time.Duration {
	if !c.IsWait() && len(c.Open) == 0 {
		now = earlier(now, c.Last.End)
	}
	return now.Sub(c.Since) - c.between
}

// Failing is how long the attempts have kept failing, back-off included. It counts up to the last inspection that found
// a fault, or from the first of evidence.LoopsAfter or more attempts that failed with the same error.
func (c *Clock) Failing(now time.Time) (failing time.Duration) {
	if c.repeats >= evidence.LoopsAfter {
		failing = now.Sub(c.failingSince)
	}
	if c.Failed != nil && !c.faultedUntil.IsZero() {
		failing = max(failing, c.faultedUntil.Sub(c.Since))
	}
	return failing
}

// Due is when the step will pass a budget, if it goes on as it was last seen.
func (c *Clock) Due(budget time.Duration, now time.Time) time.Time {
	if c.faulted && c.Failed != nil {
		return c.Since.Add(budget)
	}
	return now.Add(budget - c.Counted(now))
}

// Counted is the time that counts against the budget. A loop of quick failures is stuck too, so it counts whole.
func (c *Clock) Counted(now time.Time) time.Duration {
	if c.IsWait() {
		return now.Sub(later(c.Since, c.budgetStartsAt))
	}
	return max(c.Ran(now)-c.uncountedTime, c.Failing(now))
}

// Over reports whether the step has passed its budget, and not for a reason that excuses it.
func (c *Clock) Over(now time.Time) bool {
	budget, ok := c.Budget()
	return ok && c.Counted(now) >= budget && !c.Excused()
}

// InTime reports whether it is too early to call the step hung.
func (c *Clock) InTime(now time.Time) bool {
	budget, ok := c.Budget()
	if !ok {
		budget = cmp.Or(max(c.Step.Row().Budget, 0), step.DefaultCallBudget) + c.Last.Granted // never to be reported, yet to be explained
	}
	return c.Counted(now) < budget && c.Abandoned == nil && !c.RanOutOfGrace(now)
}

// RanOutOfGrace reports whether an exec preStop hook failed as its budget ended. The kubelet then stops the container,
// which can end the hook within moments, and its own clock began a little before the call.
func (c *Clock) RanOutOfGrace(end time.Time) bool {
	budget, ok := c.Budget()
	return ok && c.Step == step.PreStopHook && !c.IsWait() && !c.Last.Lost && c.Last.Outcome != step.OK && c.Counted(end) >= budget-hookMargin
}

// Excused reports whether the step is Expected, or may not be waiting at all.
func (c *Clock) Excused() bool { return c.apiUnavailable || c.guessed || c.Expected() }

// Expected reports whether the step waits for a reason that the kubelet reports by itself.
func (c *Clock) Expected() bool { return c.expected && len(c.InFlight()) == 0 }

// Progressing reports whether the step has measurable progress, as a pull does, and has not stalled.
func (c *Clock) Progressing() bool {
	return c.Step.Is(step.HasProgress) && len(c.Open) > 0 && !c.stalled
}

// InFlight returns the calls among Open.
func (c *Clock) InFlight() []*Step {
	if c.IsWait() {
		return nil
	}
	return c.Open
}

// showsBefore orders a pod's steps for display: those over budget first, then lifecycle steps, then the oldest.
func (c *Clock) showsBefore(other *Clock, now time.Time) bool {
	if a, b := c.Over(now), other.Over(now); a != b {
		return a
	}
	if a, b := c.Step.Is(step.Lifecycle), other.Step.Is(step.Lifecycle); a != b {
		return a
	}
	return c.Since.Before(other.Since)
}

// beginAttempt puts a step on its clock, which it starts if need be.
func (t *Timeline) beginAttempt(s *Step, noticed time.Time) {
	p := s.Pod
	i := slices.IndexFunc(p.clocks, func(c *Clock) bool {
		if s.Call == nil {
			return c.IsWait() && c.Last.basis == s.basis
		}
		// A start is retried with a new container, and a stop or a removal with the same one.
		return !c.IsWait() && c.Step == s.Name && c.Container == s.Container && c.Last.Image == s.Image &&
			(s.Name.Is(step.Starts) || c.Last.ContainerID == s.ContainerID && c.Last.SandboxID == s.SandboxID)
	})
	if i >= 0 && p.clocks[i].missed && p.lastProgress.After(p.clocks[i].Last.End) {
		t.stopClock(p.clocks[i], time.Time{}) // an attempt that was not seen got through
		i = -1
	}
	if i < 0 {
		i = len(p.clocks)
		p.clocks = append(p.clocks, &Clock{
			ID: newID(s), Pod: p, Step: s.Name, Container: s.Container, Since: s.Start, StartUnknown: s.StartUnknown, Noticed: noticed,
		})
	}
	c := p.clocks[i]
	if id, ok := t.continued[s.Key]; ok && s.Call != nil {
		c.ID = id
		delete(t.continued, s.Key)
	}
	if s.Call == nil {
		s.Name, c.Attempts = c.Step, 0 // the same wait, resumed after a call that changed nothing
	} else {
		c.expected, c.missed = false, false
	}
	if last := c.Last; s.Call != nil && last != nil && len(c.Open) == 0 {
		// The kubelet reports a pull that fails. A first stop that was interrupted, as by a restart of the kubelet, gets its
		// grace period anew.
		if s.Name == step.PullImage && last.Outcome == step.Error || c.Attempts == 1 && last.End.Sub(last.Start) < last.Granted {
			c.uncountedTime, c.failingSince = c.Ran(s.Start), s.Start
		}
		c.between += max(s.Start.Sub(last.End), 0)
	}
	c.Attempts++
	c.Last, c.Open, s.Clock = s, append(c.Open, s), c
}

// volatile matches what differs between two failures of the same kind: IDs, addresses, ports and counts.
var volatile = lazy.Regexp(`[0-9a-f-]*[0-9][0-9a-f-]*`)

// endAttempt takes a call that has ended off its clock, and stops that unless the kubelet will try again.
func (t *Timeline) endAttempt(s *Step) {
	c := s.Clock
	c.Open = slices.DeleteFunc(c.Open, func(open *Step) bool { return open == s })
	if !willRetry(s) {
		if len(c.Open) == 0 {
			c.Last = s
			t.stopClock(c, s.End)
		} else if c.Failed == nil {
			c.Since = c.Open[0].Start
		}
		return
	}
	if c.pullErrors == nil || s.Start.Sub(c.Failed.End) > queueDelay {
		c.pullErrors = nil
	}
	if s.Name == step.PullImage && s.Outcome == step.Error {
		c.pullErrors = append(c.pullErrors[:min(len(c.pullErrors), keptRepeats)], s.Error)
	}
	if c.Failed == nil || volatile().ReplaceAllString(c.Failed.Error, "") != volatile().ReplaceAllString(s.Error, "") {
		c.repeats, c.failingSince = 0, s.Start
	}
	if c.repeats > keptRepeats && c.Failed.Phase != nil {
		c.Failed.Phase.fold(c.Failed)
	}
	c.Failed = s
	c.repeats++
	if s.Outcome.Abandoned() {
		c.Abandoned = s
	}
}

// willRetry reports whether the kubelet will make the same call again.
func willRetry(s *Step) bool {
	if s.Outcome == step.OK || s.Lost || s.Pod.Ref.UID == "" || s.notFound() {
		return false
	}
	return s.Name.Is(step.Retried) || s.Name.Is(step.RetriedIfAbandoned) && s.Outcome.Abandoned()
}

func (t *Timeline) stopClock(c *Clock, at time.Time) {
	if c.missed {
		at = time.Time{}
	}
	c.Pod.clocks = slices.DeleteFunc(c.Pod.clocks, func(other *Clock) bool { return other == c })
	t.listener.ClockStopped(c, at)
}

// stopIdleClocks stops those of the pod's clocks that match and have no attempt going on.
func (t *Timeline) stopIdleClocks(p *Pod, at time.Time, match func(*Clock) bool) {
	for i := len(p.clocks) - 1; i >= 0; i-- {
		if c := p.clocks[i]; len(c.Open) == 0 && match(c) {
			t.stopClock(c, at)
		}
	}
}

// lingerTime is how long the clock of an abandoned call outlives the pod's need for it, so that the observer can see
// whether the runtime stopped working on it.
const lingerTime = 10 * time.Second

func (t *Timeline) expireClocks(p *Pod, now time.Time) {
	t.stopIdleClocks(p, now, func(c *Clock) bool {
		if c.IsWait() {
			return false
		}
		idle := now.Sub(c.Last.End)
		moot := p.deleting() && c.Step.Is(step.Starts) || p.Finished() && c.Step.Is(step.Starts) || p.gone && !c.Step.Is(step.Removes)
		if stopped := p.containers[c.Container]; c.Step == step.StopContainer && stopped != nil &&
			(stopped.id != c.Last.ContainerID || stopped.state() == evidence.Exited && c.Attempts == 1) {
			return true // the call was interrupted, and the container stopped all the same
		}
		// A pull that is called off leaves nothing behind.
		return idle > retryLimit || moot && (c.Abandoned == nil || c.Step == step.PullImage || idle > lingerTime)
	})
}

// Package decide says when to inspect a step, how long its cause stays, and what to say or cut and when. It does no I/O.
package decide

import (
	"cmp"
	"fmt"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// Refresh is the longest that a warning goes without being written again. Events expire after an hour.
	Refresh = 25 * time.Minute
	// causeWait is how long a warning waits for an inspection that names its cause.
	causeWait = 1200 * time.Millisecond
	// unwitnessedWait is how long a wait that began unseen is watched before it is reported. It may be just ending.
	unwitnessedWait = 10 * time.Second
	// heldAfter is how long the runtime has to let go of a call.
	heldAfter = 2 * time.Second
)

// Alerts remembers what has been said of each step, and which of its calls were cut. It is not safe for concurrent use.
type Alerts struct {
	findings *Findings
	steps    map[*timeline.Clock]*Said
	// cuts counts the calls of each pod that were cut, or would have been.
	cuts map[*timeline.Pod]int32
	// lastWrite is when anything was last said of a step.
	lastWrite time.Time
}

// Said is what has been said of one step. It is saved for the next observer.
type Said struct {
	// Progressed is the counted time at the last StepProgress that was logged. Shown is when the last of all was written.
	Progressed time.Duration
	Progresses int32
	Shown      time.Time
	// doing is what that one said, in short.
	doing doing

	Passed  time.Time // when it was first seen to be over budget
	Warned  time.Time
	Warning Notification
	Title   string // the step as that warning named it; a wait may be renamed since
	// Deleting is set if that warning knew of the pod's deletion.
	Deleting bool
	// Grounds counts the hops and quotes of the warning that had most.
	Grounds int

	Held     step.CallKey // the abandoned attempt that was last reported
	Holdings int32

	// lastCut is the start of the latest attempt that was cut, or would have been. It is not saved, as an observer may
	// end before its cut has reached the relay.
	lastCut time.Time
}

// NewAlerts returns alerts that take their causes from findings.
func NewAlerts(findings *Findings) *Alerts {
	return &Alerts{findings: findings, steps: map[*timeline.Clock]*Said{}, cuts: map[*timeline.Pod]int32{}}
}

// record returns the step's entry, which it makes if need be.
func (as *Alerts) record(c *timeline.Clock) *Said {
	if as.steps[c] == nil {
		as.steps[c] = &Said{}
	}
	return as.steps[c]
}

// Due returns the warnings that a step is to get now.
func (as *Alerts) Due(c *timeline.Clock, now time.Time) (due []Notification) {
	budget, budgeted := c.Budget()
	if !c.Live(now) || c.Excused() || !budgeted && c.Abandoned == nil {
		return nil
	}
	// A wait may be by design, so it is not reported before it has been inspected.
	f := as.findings.Of(c)
	if c.IsWait() && (f.Cause == nil || c.StartUnknown && now.Sub(c.Noticed) < min(budget, unwitnessedWait)) {
		return nil
	}
	a := as.record(c)
	if c.Abandoned != nil {
		due = a.stillHeld(c, f, now)
	}
	if c.Over(now) {
		due = append(due, a.overBudget(c, f, now)...)
	}
	if len(due) > 0 {
		as.lastWrite = now
	}
	return due
}

func (a *Said) overBudget(c *timeline.Clock, f Finding, now time.Time) []Notification {
	if a.Passed.IsZero() {
		a.Passed = now
	}
	cause := f.Reported()
	grounds := len(cause.Chain) + len(cause.Quotes)
	switch code := cause.Code; {
	case f.Cause != nil && f.Cause.Is(diagnose.Silent):
		return nil
	case a.Warned.IsZero():
		// The warning waits for a cause, but not for long, and not beyond the life of a hook that is being abandoned.
		fresh := f.At.After(a.Passed.Add(-Lead))
		if (!fresh || code == diagnose.Unknown || cause.Is(diagnose.Provisional)) && now.Sub(a.Passed) < causeWait {
			return nil
		}
	case code != a.Warning.Cause:
		a.Warning.Count, a.Grounds = 0, 0
	case now.Sub(a.Warned) >= Refresh:
	case cause.Deleting && !a.Deleting:
		// It now holds up a deletion, which the summary says.
	case grounds > a.Grounds && len(cause.Summary) > len(a.Warning.Overrun.Summary):
		// The wait has been followed further, or a log has told more.
	default:
		return nil
	}

	reason := StepOverBudget
	if cause.Is(diagnose.Mismatch) {
		reason = StatusMismatch
	}
	budget, _ := c.Budget()
	n := about(c, reason, cause, fmt.Sprintf("%s %s (budget %s)", title(c), lasted(c, now), safetext.Duration(budget)))
	n.Topic, n.Count, n.First = n.Topic+string(cause.Code), a.Warning.Count+1, a.Warned.IsZero()
	n.Overrun = overrun(c, cause, now)
	a.Warned, a.Warning, a.Title, a.Deleting, a.Grounds = now, n, title(c), cause.Deleting, max(a.Grounds, grounds)
	return []Notification{n}
}

// stillHeld reports a call that the kubelet is no longer waiting for, but the runtime is still working on.
func (a *Said) stillHeld(c *timeline.Clock, f Finding, now time.Time) []Notification {
	left := c.Abandoned
	refused := c.Failed != left && c.Failed.ErrorClass() == step.NameReserved
	seen := f.Current() && f.Reported().Is(diagnose.HoldsCall)
	if a.Holdings > 0 && a.Held == left.Key || f.At.Sub(left.End) < heldAfter || !f.Seen.Call.IsZero() || !refused && !seen {
		return nil
	}
	how := "given up by the kubelet"
	if left.Outcome == step.Cut {
		how = "cut"
	}
	a.Held = left.Key
	a.Holdings++
	n := about(c, CallStillHeld, f.Reported(), fmt.Sprintf("%s was %s %s ago, but the runtime has not let go of it (%s in all)",
		title(c), how, safetext.Duration(now.Sub(left.End)), age(c, now)))
	n.Count = a.Holdings
	return []Notification{n}
}

// ClockStopped returns what is to be said of a step that is over. If at is zero, it goes on under another clock.
func (as *Alerts) ClockStopped(c *timeline.Clock, at time.Time) (due []Notification) {
	a := as.steps[c]
	delete(as.steps, c)
	if a == nil || at.IsZero() || a.Passed.IsZero() && !c.RanOutOfGrace(at) {
		return nil
	}
	if budget, _ := c.Budget(); a.Warned.IsZero() {
		if c.Counted(at) < budget && !c.RanOutOfGrace(at) {
			return nil // the news of its end was late, not the step
		}
		// It ended between two turns of the loop, or while its warning was waiting for a cause.
		a.Passed = at.Add(-causeWait)
		if due = a.overBudget(c, as.findings.Of(c), at); due == nil {
			return nil
		}
	}
	text := fmt.Sprintf("%s finished after %s", a.Title, age(c, at))
	if outcome := c.Last.Outcome; outcome != step.OK {
		text = fmt.Sprintf("%s ended after %s, with the outcome %q", a.Title, age(c, at), outcome)
	}
	n := a.Warning
	n.Reason, n.ForPod, n.ForNode, n.Count, n.First, n.Overrun = StepFinished, text, text, 1, false, Overrun{}
	return append(due, n)
}

// Cut tells of a call that was cut, or under reportOnly would have been. cause may be nil.
func (as *Alerts) Cut(reason Reason, s *timeline.Step, cause *diagnose.Cause, message string) Notification {
	as.cuts[s.Pod]++
	n := Notification{
		Reason: reason, Pod: s.Pod.Ref, Step: s.Name, Container: s.Container, Topic: topic(s),
		ForPod: message, ForNode: message, PodOnly: s.Name.Is(step.Workload), Count: as.cuts[s.Pod],
	}
	if cause != nil {
		n.Cause, n.ForNode = cause.Code, message+Details(*cause)
	}
	return n
}

// PodForgotten forgets a pod.
func (as *Alerts) PodForgotten(p *timeline.Pod) { delete(as.cuts, p) }

// Warning returns the latest warning for a step that still holds the pod up, for the same cause; or nil.
func (as *Alerts) Warning(p *timeline.Pod, now time.Time) *Notification {
	var latest *Said
	for c := range p.Clocks() {
		a := as.steps[c]
		holds := a != nil && a.Warning.Cause == as.findings.Of(c).Reported().Code && c.Live(now) && c.Over(now)
		if holds && (latest == nil || a.Warned.After(latest.Warned)) {
			latest = a
		}
	}
	if latest == nil {
		return nil
	}
	return new(latest.Warning)
}

// Said returns what has been said of a step.
func (as *Alerts) Said(c *timeline.Clock) Said { return *cmp.Or(as.steps[c], &Said{}) }

// Inherit takes over what another observer has said of a step.
func (as *Alerts) Inherit(c *timeline.Clock, said Said) { as.steps[c] = &said }

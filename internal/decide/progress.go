package decide

import (
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

const (
	// writeGap is the least time from anything that is said of a step to a StepProgress. Warnings never wait for it.
	writeGap = time.Second
	// showGap has every second inspection of a step with progress written, so that no figure is older than 5 s.
	showGap = progressGap * 3 / 2
)

// doing changes when there is news of a step other than its age.
type doing struct {
	step     step.Name
	cause    diagnose.Code
	hops     int
	progress diagnose.Progress
}

// Progress returns the StepProgress that is due, if any. Steps take turns: the one that was told of longest ago goes first.
func (as *Alerts) Progress(t *timeline.Timeline, now time.Time) []Notification {
	if now.Sub(as.lastWrite) < writeGap {
		return nil
	}
	var next *timeline.Clock
	for c := range t.Clocks() {
		if due, _ := as.progressDue(c, now); due && (next == nil || as.Said(c).Shown.Before(as.Said(next).Shown)) {
			next = c
		}
	}
	if next == nil {
		return nil
	}
	f, a := as.findings.Of(next), as.record(next)
	cause, headline := f.Reported(), title(next)+" "+lasted(next, now)
	if f.Cause.Is(diagnose.WastesGrace) {
		cause = *f.Cause
	}
	n := about(next, StepProgress, cause, headline)
	// It is not called hung before its time, and nobody is sent after a cause that nobody needs yet.
	if premature(cause, next, now) || cause.Code == diagnose.Unknown && next.InTime(now) {
		n.Cause, n.ForPod, n.ForNode, cause.Advice, cause.Command = "", headline+": "+cause.Summary, headline+": "+cause.Summary, "", ""
	}
	_, reminder := as.progressDue(next, now)
	if reminder {
		a.Progressed = beyondGranted(next, f, now)
	}
	a.Progresses++
	a.Shown, a.doing, as.lastWrite = now, doingOf(next, f), now
	n.PodOnly, n.Count, n.Update, n.Overrun = true, a.Progresses, !reminder, overrun(next, cause, now)
	return []Notification{n}
}

// progressDue reports whether the step has news, or is due for a reminder. Each reminder comes when it has run twice as
// long as at the last.
func (as *Alerts) progressDue(c *timeline.Clock, now time.Time) (due, reminder bool) {
	f := as.findings.Of(c)
	if f.Cause == nil || f.Cause.Is(diagnose.Benign) || !c.Live(now) || c.Excused() || c.Pod.Ref.UID == "" {
		return false, false
	}
	a, ran := as.Said(c), beyondGranted(c, f, now)
	if _, budgeted := c.Budget(); ran < FirstAfter || !budgeted && !c.Step.Is(step.Lifecycle) {
		return false, false
	}
	reminder = ran >= a.Progressed+min(a.Progressed, Refresh)
	return reminder || doingOf(c, f) != a.doing && now.Sub(a.Shown) >= showGap, reminder
}

// beyondGranted leaves out the time that the step may take by design, unless it is wasting that.
func beyondGranted(c *timeline.Clock, f Finding, now time.Time) time.Duration {
	if f.Cause.Is(diagnose.WastesGrace) {
		return c.Counted(now)
	}
	return c.Counted(now) - c.Last.Granted
}

func doingOf(c *timeline.Clock, f Finding) doing {
	d := doing{step: c.Step, cause: f.Cause.Code, hops: len(f.Cause.Chain)}
	if f.Cause.Progress != nil {
		d.progress = *f.Cause.Progress
	}
	return d
}

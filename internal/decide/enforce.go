package decide

import (
	"fmt"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
)

// cutCandidate is one attempt that is in flight.
type cutCandidate struct {
	Step step.Name
	// Unsure is set for a hook that may be a preStop hook.
	Unsure bool
	// Age is that of this attempt alone, and Granted the grace period that its caller gave it.
	Age, Granted time.Duration
	// Deleted is set when its pod has been deleted, with or without force.
	Deleted bool
	// Stalled is for how long a pull has provably not moved, by a fresh inspection.
	Stalled time.Duration
}

// passedLimit says which limit the call has passed, as in "at its deadline of 3m"; ok is false if none.
func passedLimit(c cutCandidate, policy *config.Policy) (limit string, ok bool) {
	if c.Unsure {
		return "", false
	}
	if deadline, ok := policy.Deadline(string(c.Step)); ok && c.Age >= c.Granted+deadline {
		limit = "at its deadline of " + safetext.Duration(deadline)
		if c.Granted > 0 {
			limit += " beyond the grace period of " + safetext.Duration(c.Granted)
		}
		return limit, true
	}
	if c.Step == step.PullImage && policy.PullStall > 0 && c.Stalled >= policy.PullStall && c.Age >= policy.PullStall {
		return fmt.Sprintf("after %s without progress (pullStall)", safetext.Duration(policy.PullStall)), true
	}
	if policy.CancelOnDelete && c.Deleted && c.Step.Is(step.CutOnDelete) {
		return "because the pod was deleted (cancelOnDelete)", true
	}
	return "", false
}

// cutMessage is the error text of a cut call, which the kubelet repeats to the pod's users. cause may be nil.
func cutMessage(name step.Name, limit string, cause *diagnose.Cause, reportOnly bool) string {
	verb := "cut"
	if reportOnly {
		verb = "would cut"
	}
	message := fmt.Sprintf("crilens %s %s %s", verb, name, limit)
	if cause != nil {
		message += fmt.Sprintf(": %s (%s)", cause.Summary, cause.Code)
	}
	return message
}

// Enforcer picks the calls to cut, each once. The zero value is ready for use.
type Enforcer struct {
	// decided has the latest attempt of each step that was cut, or would have been.
	decided map[*timeline.Clock]time.Time
}

// Cut is a call that has passed a limit.
type Cut struct {
	Call       *timeline.Step
	Message    string
	ReportOnly bool
}

// Due returns those of a step's calls that have passed a limit since it was last asked.
func (e *Enforcer) Due(c *timeline.Clock, f Finding, now time.Time) (cuts []Cut) {
	if c.Pod.Ref.UID == "" || !c.Step.Is(step.Lifecycle) {
		return nil
	}
	policy := c.Pod.Policy()
	for _, s := range c.InFlight() {
		call := cutCandidate{Step: s.Name, Unsure: s.Unsure, Age: now.Sub(s.Start), Granted: s.Granted, Deleted: !c.Pod.Deleted.IsZero()}
		if f.Seen.Call.Equal(s.Start) && now.Sub(f.At) < Fresh {
			call.Stalled = diagnose.StalledFor(f.Seen.Pull)
		}
		if limit, passed := passedLimit(call, policy); passed && s.Start.After(e.decided[c]) {
			if e.decided == nil {
				e.decided = map[*timeline.Clock]time.Time{}
			}
			e.decided[c] = s.Start
			cuts = append(cuts, Cut{s, cutMessage(s.Name, limit, f.OfAttempt(s), policy.ReportOnly), policy.ReportOnly})
		}
	}
	return cuts
}

// ClockStopped forgets a step.
func (e *Enforcer) ClockStopped(c *timeline.Clock) { delete(e.decided, c) }

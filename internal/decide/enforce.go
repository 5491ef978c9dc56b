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

// passedLimit says which limit a call in flight has passed, as in "at its deadline of 3m"; ok is false if none. stalled is
// for how long a pull has provably not moved.
func passedLimit(call *timeline.Step, stalled time.Duration, policy *config.Policy, now time.Time) (limit string, ok bool) {
	if call.Unsure {
		return "", false // it may be a preStop hook
	}
	age := now.Sub(call.Start)
	if deadline, ok := policy.Deadline(string(call.Name)); ok && age >= call.Granted+deadline {
		limit = "at its deadline of " + safetext.Duration(deadline)
		if call.Granted > 0 {
			limit += " beyond the grace period of " + safetext.Duration(call.Granted)
		}
		return limit, true
	}
	if call.Name == step.PullImage && policy.PullStall > 0 && stalled >= policy.PullStall && age >= policy.PullStall {
		return fmt.Sprintf("after %s without progress (pullStall)", safetext.Duration(policy.PullStall)), true
	}
	if policy.CancelOnDelete && !call.Pod.Deleted.IsZero() && call.Name.Is(step.CutOnDelete) {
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

// Cut is a call that has passed a limit.
type Cut struct {
	Call       *timeline.Step
	Message    string
	ReportOnly bool
}

// DueCuts returns those of a step's calls that have passed a limit, each once.
func (as *Alerts) DueCuts(c *timeline.Clock, now time.Time) (cuts []Cut) {
	if c.Pod.Ref.UID == "" || !c.Step.Is(step.Lifecycle) {
		return nil
	}
	f, policy := as.findings.Of(c), c.Pod.Policy()
	for _, s := range c.InFlight() {
		var stalled time.Duration
		if f.Seen.Call.Equal(s.Start) && now.Sub(f.At) < Fresh {
			stalled = diagnose.StalledFor(f.Seen.Pull)
		}
		if limit, passed := passedLimit(s, stalled, policy, now); passed && s.Start.After(as.Said(c).lastCut) {
			as.record(c).lastCut = s.Start
			cuts = append(cuts, Cut{s, cutMessage(s.Name, limit, f.OfAttempt(s), policy.ReportOnly), policy.ReportOnly})
		}
	}
	return cuts
}

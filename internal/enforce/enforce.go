// Package enforce decides whether to cut a call. It does no I/O.
package enforce

import (
	"fmt"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/safetext"
	"github.com/crilens/crilens/internal/step"
)

// Call is one attempt that is in flight.
type Call struct {
	Step step.Name
	// Unsure is set for a hook that may be a preStop hook.
	Unsure bool
	// Age is that of this attempt alone, and Granted the grace period that its caller gave it.
	Age, Granted time.Duration
	// Deleted is set when its pod has been deleted, with or without force.
	Deleted bool
	// Stalled is for how long a pull has provably not moved, by a fresh look.
	Stalled time.Duration
}

// Limit says which limit the call has passed, as in "at its deadline of 3m"; ok is false if none.
func Limit(c Call, policy *config.Policy) (limit string, ok bool) {
	if c.Unsure {
		return "", false
	}
	if deadline, ok := Deadline(c, policy); ok && c.Age >= deadline {
		limit = "at its deadline of " + safetext.Duration(deadline-c.Granted)
		if c.Granted > 0 {
			limit += " beyond the grace period of " + safetext.Duration(c.Granted)
		}
		return limit, true
	}
	if c.Step == step.PullImage && policy.PullStall > 0 && c.Stalled >= policy.PullStall && c.Age >= policy.PullStall {
		return fmt.Sprintf("after %s without progress (pullStall)", safetext.Duration(policy.PullStall)), true
	}
	if policy.CancelOnDelete && c.Deleted && (c.Step == step.PullImage || c.Step == step.PostStartHook) {
		return "because the pod was deleted (cancelOnDelete)", true
	}
	return "", false
}

// Deadline is the age at which the call is cut, whatever it is doing.
func Deadline(c Call, policy *config.Policy) (time.Duration, bool) {
	deadline, ok := policy.Deadline(string(c.Step))
	return c.Granted + deadline, ok
}

// Message is the error text of a cut call, which the kubelet repeats to the pod's users. cause may be nil.
func Message(name step.Name, limit string, cause *diagnose.Cause, reportOnly bool) string {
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

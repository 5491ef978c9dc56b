package decide

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// Findings remembers what the inspections found for each step, for the stages that report. The zero value is not ready
// for use, and it is not safe for concurrent use.
type Findings struct {
	clocks map[*timeline.Clock]*Finding
	kills  map[*timeline.Pod]kill
}

// Finding is the outcome of a step's latest inspection. It is zero for a step that has had none.
type Finding struct {
	// Cause is the one that stands. It is nil if there has been no inspection.
	Cause *diagnose.Cause
	Seen  evidence.Snapshot
	// At is when the inspection began, and first when the step's first one did.
	At, first time.Time

	hold hold
	// inGrace is what the container last did with its stop signal, which no inspection shows once it is being killed.
	inGrace *diagnose.Cause
}

// kill is a pod's latest stop that ran out its grace period.
type kill struct {
	stop  *timeline.Step
	cause *diagnose.Cause
}

// NewFindings returns an empty record.
func NewFindings() *Findings {
	return &Findings{clocks: map[*timeline.Clock]*Finding{}, kills: map[*timeline.Pod]kill{}}
}

// Activity is what the finding tells the timeline of the pod. The step must have been inspected.
func (f Finding) Activity() evidence.Activity {
	c := f.Cause
	return evidence.Activity{
		Step: c.Step, Since: c.Since, Explained: c.Code != diagnose.Unknown, Expected: c.Is(diagnose.Silent), Stalled: c.Is(diagnose.Stalled),
		Faulted: f.Current() && c.IsFault() && !c.Is(diagnose.Hang), Guessed: c.Is(diagnose.Guess), Stages: diagnose.Stages(f.Seen),
	}
}

// Note records what an inspection, begun at that time, found for a clock that still runs.
func (fs *Findings) Note(c *timeline.Clock, seen evidence.Snapshot, found diagnose.Cause, at time.Time) Finding {
	f := fs.clocks[c]
	if f == nil {
		f = &Finding{first: at}
		fs.clocks[c] = f
	}
	f.Cause, f.Seen, f.At = new(f.hold.weigh(c, f.Cause, found, at)), seen, at
	if found.Step == step.StopContainer && found.Is(diagnose.Silent) {
		f.inGrace = &found
	}
	return *f
}

// premature reports whether it is too early to call the step hung. The summary then says only what the step is doing.
func premature(cause diagnose.Cause, c *timeline.Clock, now time.Time) bool {
	return cause.Is(diagnose.Hang) && c.InTime(now)
}

// Of returns what was last found for a step.
func (fs *Findings) Of(c *timeline.Clock) Finding { return *cmp.Or(fs.clocks[c], &Finding{}) }

// OfAttempt returns the step's cause if that was proven while the attempt ran, and otherwise nil.
func (f Finding) OfAttempt(s *timeline.Step) *diagnose.Cause {
	if f.hold.proven.Before(s.Start) {
		return nil
	}
	return f.Cause
}

// Current reports whether the latest inspection proved the cause, which otherwise stands on an earlier one.
func (f Finding) Current() bool { return f.hold.proven.Equal(f.At) }

// settled is for how long inspections have kept proving one fault; zero if the latest did not.
func (f Finding) settled() time.Duration {
	if f.Cause == nil || !f.Current() || !f.Cause.IsFault() || f.Cause.Is(diagnose.Provisional) {
		return 0
	}
	return f.At.Sub(f.hold.since)
}

// Fading reports whether the cause will clear unless one of the next inspections proves it again.
func (f Finding) Fading() bool { return f.hold.fading() }

// Reported is the cause as far as events go.
func (f Finding) Reported() diagnose.Cause {
	if f.Cause == nil || f.Cause.Is(diagnose.Silent) {
		return diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom, Summary: "no cause has been found yet"}
	}
	return *f.Cause
}

// StepEnded returns the cause to remember an attempt by; nil if there is none.
func (fs *Findings) StepEnded(s *timeline.Step) (cause *diagnose.Cause) {
	if cause = fs.Of(s.Clock).OfAttempt(s); cause != nil && !s.Outcome.Abandoned() {
		// What a step that was in time did in its last moments is not why it took that time.
		brief := !s.Clock.Over(s.End) && s.End.Sub(cause.Since) < s.End.Sub(s.Start)/2
		if brief || premature(*cause, s.Clock, s.End) {
			cause = nil
		}
	}
	ranOut := s.Name == step.StopContainer && s.Outcome == step.OK && s.Granted > 0 && s.End.Sub(s.Start) >= s.Granted
	if ranOut && s.Pod.Ref.UID != "" {
		if cause == nil || cause.Is(diagnose.Symptom) {
			cause = cmp.Or(fs.Of(s.Clock).inGrace, cause)
		}
		cause = new(diagnose.Killed(s.Container, s.Granted, cause))
		fs.kills[s.Pod] = kill{s, cause}
	}
	return cause
}

// Killed says why a stop among the pod's latest steps ran out its grace period; nil if none did.
func (fs *Findings) Killed(p *timeline.Pod) *diagnose.Cause {
	if k := fs.kills[p]; slices.Contains(p.Steps(), k.stop) {
		return k.cause
	}
	return nil
}

// ClockStopped forgets a step.
func (fs *Findings) ClockStopped(c *timeline.Clock) { delete(fs.clocks, c) }

// PodForgotten forgets a pod.
func (fs *Findings) PodForgotten(p *timeline.Pod) { delete(fs.kills, p) }

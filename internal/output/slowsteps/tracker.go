// Package slowsteps follows each step that was reported to be over its budget, until its pod has started or stopped. It
// says when the history gets a record, and logs each slow start or termination once. It does no I/O of its own.
package slowsteps

import (
	"log/slog"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/pod/traceid"
	"github.com/crilens/crilens/internal/view"
)

const (
	// A step that lasts is recorded anew after rewriteAfter, or a quarter of its age if that is longer. That is how much
	// of its time a power cut can hide.
	rewriteAfter = 30 * time.Second
	// maxPerPod bounds the steps that are followed for a pod that never comes to rest.
	maxPerPod = 32
)

// Outputs are where a tracker reports. Without a Log, as in a snapshot, it follows nothing.
type Outputs struct {
	// Record must not wait. It is nil if no history is kept.
	Record func(history.Record)
	// RecordStart is the same for every start.
	RecordStart func(view.Start)
	Log         *slog.Logger
	// Header says which node this is, and whether its calls are seen.
	Header func(now time.Time) view.Header
	// Traced is set when spans are exported.
	Traced bool
}

// Tracker is not safe for concurrent use. While no step is slow it holds nothing and does nothing.
type Tracker struct {
	Outputs
	timeline *timeline.Timeline
	findings *decide.Findings
	pods     map[string][]*slowStep // by UID
}

// Saved is a step that is being followed, as the next observer gets it.
type Saved struct {
	view.SlowStep
	// Phase is the trace of the phase in which the step passed its budget; zero if it had none.
	Phase traceid.Trace
	// Stopped is set when the step is over.
	Stopped  bool
	Recorded time.Time
}

type slowStep struct {
	Saved
	// clock is nil for a step that is over, or that may continue under a new clock. orphaned is when it became nil.
	clock    *timeline.Clock
	orphaned time.Time
}

// New returns a tracker for the steps of a timeline.
func New(t *timeline.Timeline, findings *decide.Findings) *Tracker {
	return &Tracker{timeline: t, findings: findings, pods: map[string][]*slowStep{}}
}

// Running follows a step that has had a warning, and goes on.
func (t *Tracker) Running(c *timeline.Clock, now time.Time) {
	if t.Log == nil {
		return
	}
	s, cause := t.follow(c), t.fault(c)
	lasted := c.Live(now) && now.Sub(s.Recorded) >= max(rewriteAfter, s.Recorded.Sub(s.Since)/4)
	if s.Recorded.IsZero() || lasted || s.Step != c.Step || cause != nil && cause.Code != s.Cause.Code {
		t.update(s, now)
		t.record(s, c.Pod, now)
	}
}

// fault returns the step's current cause. It is nil while the step is only backing off, which is not why it was slow.
func (t *Tracker) fault(c *timeline.Clock) *diagnose.Cause {
	if cause := t.findings.Of(c).Cause; cause != nil && !cause.Is(diagnose.Silent) {
		return cause
	}
	return nil
}

// Stopped records the end of a step that has had a warning. If at is zero, its end was not seen.
func (t *Tracker) Stopped(c *timeline.Clock, at time.Time) {
	if t.Log == nil {
		return
	}
	s := t.follow(c)
	if !at.IsZero() {
		t.update(s, at)
		if s.Stopped = true; !c.Last.Lost {
			s.Outcome, s.Error = c.Last.Outcome, c.Last.Error
		}
		t.record(s, c.Pod, at)
	}
	s.clock = nil
}

func (t *Tracker) follow(c *timeline.Clock) *slowStep {
	uid := c.Pod.Ref.UID
	steps := t.pods[uid]
	for _, s := range steps {
		if s.ID == c.ID {
			s.clock, s.orphaned = c, time.Time{}
			return s
		}
	}
	s := &slowStep{clock: c}
	s.ID = c.ID
	if c.Last.Phase != nil {
		s.Phase = c.Last.Phase.Trace
	}
	if i := slices.IndexFunc(steps, func(s *slowStep) bool { return s.clock == nil }); i >= 0 && len(steps) >= maxPerPod {
		steps = slices.Delete(steps, i, i+1)
	}
	t.pods[uid] = append(steps, s)
	return s
}

// update copies from the step's clock.
func (t *Tracker) update(s *slowStep, now time.Time) {
	c, end := s.clock, now
	if !c.IsWait() && len(c.Open) == 0 {
		end = c.Last.End
	}
	budget, _ := c.Budget()
	s.Ref, s.Step, s.Container, s.Since, s.StartUnknown = c.Pod.Ref, c.Step, c.Container, c.Since, c.StartUnknown
	s.Seconds, s.Attempts, s.BudgetSeconds = end.Sub(c.Since).Round(time.Millisecond).Seconds(), c.Attempts, budget.Seconds()
	if phase := s.phaseIn(c.Pod); phase != nil {
		s.Deleted = phase.Interrupted && !c.Pod.Deleted.IsZero()
	}
	if t.fault(c) != nil || s.Cause.Code == "" {
		s.Cause = answers.PastCause(t.findings.Of(c).Reported())
	}
}

func (s *slowStep) phaseIn(p *timeline.Pod) *timeline.Phase {
	if i := slices.IndexFunc(p.Phases, func(ph *timeline.Phase) bool { return ph.Trace == s.Phase }); i >= 0 {
		return p.Phases[i]
	}
	return nil
}

func (t *Tracker) record(s *slowStep, p *timeline.Pod, now time.Time) {
	header := t.Header(now)
	if s.Recorded, s.Source = now, header.Source; t.Record == nil {
		return
	}
	r := history.Record{SlowStep: s.SlowStep, Node: header.Node}
	if p.Ref.UID != "" {
		r.State = p.State()
	}
	if phase := s.phaseIn(p); phase != nil {
		if r.Timeline = answers.StepViews(timeline.StepsOf(phase), now); t.Traced {
			r.TraceID = s.Phase.String()
		}
	} else if s.Step.Is(step.Lifecycle) {
		r.Timeline = answers.StepViews(p.Steps(), now)
	}
	t.Record(r)
}

// Advance logs the phases that have ended, or lack only readiness, and whose slow steps are over, and drops those steps.
func (t *Tracker) Advance(now time.Time) {
	for uid, steps := range t.pods {
		p := t.timeline.Pod(uid)
		for _, s := range steps {
			if s.clock == nil && s.orphaned.IsZero() {
				s.orphaned = now
			}
			// Its end was missed.
			s.Stopped = s.Stopped || s.clock == nil && now.Sub(s.orphaned) > timeline.InheritFor
		}
		var kept []*slowStep
		for _, s := range steps {
			if !s.Stopped || !t.conclude(s, p, now) {
				kept = append(kept, s)
			}
		}
		if t.pods[uid] = kept; kept == nil {
			delete(t.pods, uid)
		}
	}
}

// conclude does what is left to do for a step that is over, and reports whether that was all. p may be nil.
func (t *Tracker) conclude(s *slowStep, p *timeline.Pod, now time.Time) bool {
	if s.Phase == (traceid.Trace{}) {
		return true
	}
	if p == nil || s.phaseIn(p) == nil {
		return now.Sub(s.orphaned) > timeline.InheritFor // an observer that has just started may yet come to see it
	}
	phase := s.phaseIn(p)
	together := slices.DeleteFunc(slices.Clone(t.pods[s.Ref.UID]), func(other *slowStep) bool { return other.Phase != s.Phase })
	if phase.End.IsZero() && p.State() != evidence.PodRunning || slices.ContainsFunc(together, func(other *slowStep) bool { return !other.Stopped }) {
		return false
	}
	if s == together[len(together)-1] {
		t.logPhase(phase, together, now)
		t.record(s, p, now) // for the steps that came after it
	}
	return true
}

// RecordRunning records how long the steps that go on have lasted, for when the observer stops.
func (t *Tracker) RecordRunning(now time.Time) {
	for _, steps := range t.pods {
		for _, s := range steps {
			if s.clock != nil {
				t.update(s, now)
				t.record(s, s.clock.Pod, now)
			}
		}
	}
}

// Save returns the steps that are being followed.
func (t *Tracker) Save() (saved []Saved) {
	for _, steps := range t.pods {
		for _, s := range steps {
			saved = append(saved, s.Saved)
		}
	}
	return saved
}

// Inherit goes on with the steps that another observer saved.
func (t *Tracker) Inherit(saved []Saved) {
	for _, s := range saved {
		t.pods[s.Ref.UID] = append(t.pods[s.Ref.UID], &slowStep{Saved: s})
	}
}

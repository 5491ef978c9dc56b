package decide

import (
	"slices"
	"testing"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// testCall is a timeline with one call of the pod shop/web in flight, on a clock of its own.
type testCall struct {
	Timeline   *timeline.Timeline
	Clock      *timeline.Clock
	Began, Now time.Time
	// These are called if they are set.
	OnStepEnded    func(*timeline.Step)
	OnClockStopped func(*timeline.Clock, time.Time)

	call step.Call
}

func beginCall(t testing.TB, configText string, method step.Name) *testCall {
	t.Helper()
	cfg, err := config.Parse("test", []byte(configText))
	if err != nil {
		t.Fatal(err)
	}
	began := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	c := &testCall{Began: began, Now: began, call: step.Call{Method: method, Target: &step.Target{Namespace: "shop", Pod: "web", UID: "uid"}}}
	c.Timeline = timeline.New(cfg, listener{c})
	c.Timeline.SetSources(timeline.Sources{Calls: true})
	c.Timeline.Apply(step.Change{Call: c.call, At: began})
	c.Clock = slices.Collect(c.Timeline.Clocks())[0]
	return c
}

// Pass lets time go by.
func (c *testCall) Pass(d time.Duration) {
	c.Now = c.Now.Add(d)
	c.Timeline.Advance(c.Now)
}

// End ends the call.
func (c *testCall) End(outcome step.Outcome) {
	c.call.End = &step.End{Outcome: outcome, Made: "sandbox"}
	c.Timeline.Apply(step.Change{Call: c.call, At: c.Now})
}

// Retry makes the call again, a moment after it has failed.
func (c *testCall) Retry() {
	c.Pass(time.Millisecond)
	c.call.End = nil
	c.Timeline.Apply(step.Change{Call: c.call, At: c.Now})
}

type listener struct{ *testCall }

func (l listener) StepEnded(s *timeline.Step) {
	if l.OnStepEnded != nil {
		l.OnStepEnded(s)
	}
}

func (l listener) ClockStopped(c *timeline.Clock, at time.Time) {
	if l.OnClockStopped != nil {
		l.OnClockStopped(c, at)
	}
}

func (listener) PhaseEnded(*timeline.Phase) {}
func (listener) PodForgotten(*timeline.Pod) {}
func (listener) PodDropped()                {}

func (listener) PodStarted(*timeline.Pod, time.Time) {}

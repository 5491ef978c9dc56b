package decide

import (
	"testing"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// cutCandidate describes one attempt that is in flight.
type cutCandidate struct {
	Step                  step.Name
	Age, Granted, Stalled time.Duration
	Unsure, Deleted       bool
}

func TestLimit(t *testing.T) {
	const (
		deadlines = "enforce: {deadlines: {RunPodSandbox: 1m, StopContainer: 20s, PostStartHook: 1m}}"
		stall     = "enforce: {pullStall: 3m}"
		onDelete  = "enforce: {cancelOnDelete: true}"
	)
	for name, c := range map[string]struct {
		config string
		call   cutCandidate
		want   string
	}{
		"nothing by default":    {"", cutCandidate{Step: step.PullImage, Age: time.Hour, Stalled: time.Hour, Deleted: true}, ""},
		"before the deadline":   {deadlines, cutCandidate{Step: step.RunPodSandbox, Age: time.Minute - 1}, ""},
		"at the deadline":       {deadlines, cutCandidate{Step: step.RunPodSandbox, Age: time.Minute}, "at its deadline of 1m"},
		"another step":          {deadlines, cutCandidate{Step: step.CreateContainer, Age: time.Hour}, ""},
		"in the grace period":   {deadlines, cutCandidate{Step: step.StopContainer, Age: 49 * time.Second, Granted: 30 * time.Second}, ""},
		"past the grace period": {deadlines, cutCandidate{Step: step.StopContainer, Age: 50 * time.Second, Granted: 30 * time.Second}, "at its deadline of 20s beyond the grace period of 30s"},
		"maybe a preStop hook":  {deadlines, cutCandidate{Step: step.PostStartHook, Age: time.Hour, Unsure: true}, ""},
		"a long pull":           {stall, cutCandidate{Step: step.PullImage, Age: time.Hour, Stalled: 2 * time.Minute}, ""},
		"a stalled pull":        {stall, cutCandidate{Step: step.PullImage, Age: time.Hour, Stalled: 3 * time.Minute}, "after 3m without progress (pullStall)"},
		"a stalled pull's heir": {stall, cutCandidate{Step: step.PullImage, Age: time.Second, Stalled: time.Hour}, ""},
		"the pause image":       {stall, cutCandidate{Step: step.RunPodSandbox, Age: time.Hour, Stalled: time.Hour}, ""},
		"a live pod's hook":     {onDelete, cutCandidate{Step: step.PostStartHook, Age: time.Hour}, ""},
		"a deleted pod's hook":  {onDelete, cutCandidate{Step: step.PostStartHook, Deleted: true}, "because the pod was deleted (cancelOnDelete)"},
		"a deleted pod's pull":  {onDelete, cutCandidate{Step: step.PullImage, Deleted: true}, "because the pod was deleted (cancelOnDelete)"},
		"its preStop hook":      {onDelete, cutCandidate{Step: step.PreStopHook, Age: time.Hour, Deleted: true}, ""},
		"its stop":              {onDelete, cutCandidate{Step: step.StopContainer, Age: time.Hour, Deleted: true}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			cfg, err := config.Parse("test", []byte(c.config))
			if err != nil {
				t.Fatal(err)
			}
			now := time.Now()
			call := &timeline.Step{Pod: &timeline.Pod{}, Name: c.call.Step, Start: now.Add(-c.call.Age), Granted: c.call.Granted, Unsure: c.call.Unsure}
			if c.call.Deleted {
				call.Pod.Deleted = now
			}
			if got, cut := passedLimit(call, c.call.Stalled, cfg.For(config.Pod{}), now); got != c.want || cut != (c.want != "") {
				t.Errorf("got %q, %t; want %q", got, cut, c.want)
			}
		})
	}
}

func TestEachAttemptIsCutOnce(t *testing.T) {
	call, alerts := beginCall(t, "enforce: {deadlines: {RunPodSandbox: 1m}}", step.RunPodSandbox), NewAlerts(NewFindings())
	for attempt := range 2 {
		call.Pass(time.Minute)
		if first, again := alerts.DueCuts(call.Clock, call.Now), alerts.DueCuts(call.Clock, call.Now); len(first) != 1 || len(again) != 0 {
			t.Errorf("attempt %d is cut %d times, and then %d times", attempt, len(first), len(again))
		}
		call.End(step.Cut)
		call.Retry()
	}
}

func TestMessageHasTheSummaryButNotTheEvidence(t *testing.T) {
	cause := &diagnose.Cause{Code: "cni-hung", Summary: "a plugin waits", Evidence: []diagnose.Fact{{Text: "/run/xtables.lock"}}}
	if got, want := cutMessage(step.RunPodSandbox, "at its deadline of 1m", cause, false), "crilens cut RunPodSandbox at its deadline of 1m: a plugin waits (cni-hung)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if got, want := cutMessage(step.PullImage, "at its deadline of 1m", nil, true), "crilens would cut PullImage at its deadline of 1m"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

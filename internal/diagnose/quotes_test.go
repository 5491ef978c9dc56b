package diagnose

import (
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestErrorThatTheRuntimeRepeatsIsQuoted(t *testing.T) {
	s := evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{UID: "u"}, Step: step.StopContainer}, Node: &evidence.Node{}, Quotes: []evidence.Quote{
		{Source: evidence.RuntimeLog, Count: 5, Text: "collecting metrics"},
		{Source: evidence.RuntimeLog, Count: 4, Text: "failed to unmount target <path>: device or resource busy"},
	}}
	if got := Explain(s); !strings.HasSuffix(got.Summary, "device or resource busy") || len(got.Quotes) != 1 {
		t.Errorf("%+v", got)
	}
}

func TestFailureOfEachRunIsNoLoopOfTheKubelet(t *testing.T) {
	now := time.Date(2026, 5, 1, 12, 0, 0, 0, time.UTC)
	for attempt, loops := range []bool{true, false} {
		pod := &evidence.RuntimePod{Containers: []evidence.Container{{Name: "app", Attempt: uint32(attempt), State: evidence.Exited, Created: now.Add(-time.Minute)}}}
		s := evidence.Snapshot{
			Subject: evidence.Subject{Pod: evidence.PodRef{UID: "u"}, Step: step.KubeletWait, Since: now.Add(-time.Minute)},
			Node:    &evidence.Node{Now: now, Runtime: evidence.Runtime{Pods: map[string]*evidence.RuntimePod{"u": pod}}},
			Quotes:  []evidence.Quote{{Source: evidence.KubeletLog, Count: 2, Fails: true, Last: now}},
		}
		if got := Explain(s); (got.Code == "retry-loop") != loops {
			t.Errorf("two failures in %d runs: %+v", attempt+1, got)
		}
	}
}

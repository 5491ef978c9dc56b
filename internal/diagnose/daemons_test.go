package diagnose

import (
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestKubeletThatIsNotFoundIsGoneOnlyWithoutAHeartbeat(t *testing.T) {
	for unrenewed, want := range map[time.Duration]Code{5 * time.Second: Unknown, 20 * time.Second: "kubelet-stalled"} {
		node := &evidence.Node{Lease: evidence.Lease{Interval: 10 * time.Second, Unrenewed: unrenewed}}
		if got := Explain(evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{UID: "u"}, Step: step.KubeletWait}, Node: node}); got.Code != want {
			t.Errorf("after %s: %+v", unrenewed, got)
		}
	}
}

func TestErrorThatTheRuntimeRepeatsIsQuoted(t *testing.T) {
	s := evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{UID: "u"}, Step: step.StopContainer}, Node: &evidence.Node{}, Quotes: []evidence.Quote{
		{Source: evidence.RuntimeLog, Count: 5, Text: "collecting metrics"},
		{Source: evidence.RuntimeLog, Count: 4, Text: "failed to unmount target <path>: device or resource busy"},
	}}
	if got := Explain(s); !strings.HasSuffix(got.Summary, "device or resource busy") || len(got.Quotes) != 1 {
		t.Errorf("%+v", got)
	}
}

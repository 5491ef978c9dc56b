package diagnose

import (
	"strings"
	"testing"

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

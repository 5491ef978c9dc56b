package feed

import (
	"strings"
	"testing"

	"github.com/crilens/crilens/internal/pod/step"
)

func TestErrorOfAnOlderRelayIsClassifiedAndRedacted(t *testing.T) {
	old := step.End{Outcome: step.Error, Error: `failed to reserve sandbox name "web": see https://***host/v3?token=hunter2`}
	changes := NewReader(1, nil).apply(state{Finished: []step.Call{{ID: 1, End: &old}}}).Changes
	if end := changes[len(changes)-1].Call.End; end.ErrorClass() != step.NameReserved || strings.Contains(end.Error, "hunter2") {
		t.Errorf("the end is %+v", end)
	}
}

package diagnose

import (
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The causes that the kubelet reports by itself repeat its reason. Its message may quote a command or a variable, so
// they repeat only what redact.WaitingMessage recognises.

// waitingFor reports whether the API has the step's container waiting for one of the reasons, while no call is made.
func waitingFor(s evidence.Snapshot, reasons ...string) (string, bool) {
	if reason := s.WaitingReason(); s.Call.IsZero() && !s.Deleting && slices.Contains(reasons, reason) {
		return reason, true
	}
	return "", false
}

func kubeletSays(s evidence.Snapshot, reason string) []Fact {
	return []Fact{{Text: fmt.Sprintf("the kubelet has container %s as %s", s.Container, safetext.Name(reason))}}
}

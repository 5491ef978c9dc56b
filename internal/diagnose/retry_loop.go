package diagnose

import (
	"fmt"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxQuoted leaves room in an event for the rest of its message.
	maxQuoted = 240
)

var retryLoop = Kind{Code: "retry-loop", Traits: Symptom, Prove: proveRetryLoop}

// proveRetryLoop explains a step whose attempts all fail alike. It comes last, as the error is often a mere symptom.
func proveRetryLoop(s evidence.Snapshot) (Cause, bool) {
	if !keepsFailing(s) || s.LastError == "" {
		return Cause{}, false
	}
	failure := safetext.Message(s.LastError)
	cause := Cause{
		Summary:  fmt.Sprintf("the call has failed %d times in a row", s.Repeats),
		Advice:   "act on the error; the kubelet keeps trying, and the pod goes on once the call succeeds",
		Command:  podEvents(s),
		Evidence: []Fact{{Text: fmt.Sprintf("the last %d attempts failed with: %s", s.Repeats, failure)}},
	}
	if s.ErrorClass == step.NameReserved {
		return refusedRetries(s, cause), true
	}
	return withError(s, cause, failure), true
}

// quoteForPod makes a runtime's error fit for a summary, which the pod's users read: it keeps only recognised words, so
// the error itself belongs in the evidence. A long one loses its outer clauses: each layer of the runtime
// wraps the error of the one below, so the reason comes last.
func quoteForPod(failure string) string {
	text := redact.ForPod(failure)
	for len(text) > maxQuoted {
		_, inner, wrapped := strings.Cut(strings.TrimPrefix(text, "…: "), ": ")
		if !wrapped {
			break
		}
		text = "…: " + inner
	}
	return safetext.Line(text, maxQuoted)
}

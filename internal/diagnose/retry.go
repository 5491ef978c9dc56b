package diagnose

import (
	"fmt"
	"strings"

	"github.com/crilens/crilens/internal/safetext"
)

const (
	loopsAfter = 3
	// maxQuoted leaves room in an event for the rest of its message.
	maxQuoted = 400
)

// retryLoop explains a step whose attempts all fail alike. It comes last, as the error is often a mere symptom.
func retryLoop(s Snapshot) (Cause, bool) {
	if s.Repeats < loopsAfter || s.LastError == "" {
		return Cause{}, false
	}
	failure := safetext.Message(s.LastError)
	cause := Cause{
		Code:     RetryLoop,
		Summary:  fmt.Sprintf("%s has failed %d times in a row: %s", s.Step, s.Repeats, safetext.Line(safetext.ForPod(failure), maxQuoted)),
		Advice:   "act on the error; the kubelet keeps trying, and the pod goes on once the call succeeds",
		Evidence: []Fact{{Text: fmt.Sprintf("the last %d attempts failed with: %s", s.Repeats, failure)}},
	}
	if strings.Contains(failure, "is reserved") {
		cause.Summary = fmt.Sprintf("the runtime is still at work on an earlier %s, and has refused %d retries", s.Step, s.Repeats)
		cause.Advice = "wait for the first attempt to end, or ask the node's operator to restart the runtime"
		cause.OperatorAdvice = "have the runtime dump its goroutines with SIGUSR1 to see what the first attempt waits for, then restart it"
	}
	return cause, true
}

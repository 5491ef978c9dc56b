package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var cutByDeadline = Kind{Code: "cut-by-deadline", Traits: Symptom, Prove: proveCutByDeadline}

// proveCutByDeadline explains a back-off that crilens itself brought about.
func proveCutByDeadline(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	if f.Outcome != step.Cut || !afterFailure(s, longestBackOff) || awaitsPull(s) {
		return Cause{}, false
	}
	cause := Cause{
		// The error is crilens's own, and written for the pod's users.
		Summary:        "the kubelet is backing off, because " + f.Error,
		Advice:         "mend what made the step slow; if it needs that long, ask the node's operator for a longer deadline",
		OperatorAdvice: "mend what made the step slow, or give it longer under enforce in the configuration",
		Command:        "crilens config",
		Evidence:       []Fact{failureFact(s)},
	}
	// Any other step is tried again within seconds, and is no less stuck meanwhile.
	if s.Step == step.KubeletWait || s.Step == step.PullImage {
		cause.Traits = Silent
	}
	return cause, true
}

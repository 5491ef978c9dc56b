package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// startError is the crash loop of a container that never ran, and so has no log.
func startError(s evidence.Snapshot) (Cause, bool) {
	cause := Cause{
		Summary: fmt.Sprintf("container %s cannot be started, and the kubelet is backing off", s.Container),
		Advice:  "read the runtime's whole error in the pod's events",
		Command: podEvents(s),
	}
	if f := s.Failure; f.Step == step.StartContainer && f.Outcome == step.Error {
		cause.Evidence = []Fact{failureFact(s)}
		return withError(s, cause, f.Error), true
	}
	cause.Evidence = kubeletSays(s, "StartError")
	return withError(s, cause, ""), lastExit(s).Reason == "StartError"
}

package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var initRunning = Kind{Code: "init-running", Traits: Workload, Prove: proveInitRunning}

// proveInitRunning explains a pod that waits for one of its own init containers.
func proveInitRunning(s evidence.Snapshot) (Cause, bool) {
	c, ok := s.InRuntime().Latest(s.Container)
	if s.Step != step.InitContainer || !ok || c.State != evidence.Running {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("init container %s has not exited", s.Container),
		Advice:   "see what it waits for",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.Container),
		Evidence: []Fact{{Text: fmt.Sprintf("the runtime has %s as running, and the later containers wait for it", s.Container)}},
	}
	if evidence.Sidecar(new(evidence.SpecOf(s.API, s.Container))) {
		cause.Summary = fmt.Sprintf("sidecar %s has not passed its startup probe", s.Container)
	}
	return cause, true
}

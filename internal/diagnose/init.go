package diagnose

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/step"
)

// initRunning explains a pod that waits for one of its own init containers.
func initRunning(s Snapshot) (Cause, bool) {
	c, ok := s.InRuntime().latest(s.Container)
	if s.Step != step.InitContainer || !ok || c.State != Running {
		return Cause{}, false
	}
	cause := Cause{
		Code:     InitRunning,
		Summary:  fmt.Sprintf("init container %s has not exited", s.Container),
		Advice:   fmt.Sprintf("see what it waits for: kubectl logs -n %s %s -c %s", s.Pod.Namespace, s.Pod.Name, s.Container),
		Evidence: []Fact{{Text: fmt.Sprintf("the runtime has %s as running, and the later containers wait for it", s.Container)}},
	}
	if slices.ContainsFunc(s.specs(), func(c corev1.Container) bool { return c.Name == s.Container && Sidecar(&c) }) {
		cause.Summary = fmt.Sprintf("sidecar %s has not passed its startup probe", s.Container)
	}
	return cause, true
}

package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
)

var containerConfigError = Kind{Code: "container-config-error", Traits: Silent, Prove: proveContainerConfigError}

// proveContainerConfigError explains a container for which the kubelet cannot put a configuration together.
func proveContainerConfigError(s evidence.Snapshot) (Cause, bool) {
	reason, ok := waitingFor(s, "CreateContainerConfigError")
	if !ok {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("the kubelet cannot configure container %s (%s)", s.Container, reason),
		Advice:   "read the kubelet's message in the pod's events",
		Command:  podEvents(s),
		Evidence: kubeletSays(s, reason),
	}
	message := redact.WaitingMessage(evidence.StatusOf(s.API, s.Container).State.Waiting)
	if message != "" {
		cause.Summary = fmt.Sprintf("the kubelet cannot configure container %s: %s", s.Container, message)
	}
	if known, ok := errtable.Match(message); ok {
		cause = withAdvice(s, cause, known)
	}
	return cause, true
}

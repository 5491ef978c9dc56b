package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

var sigtermIgnored = Kind{Code: "sigterm-ignored", Traits: Silent | WastesGrace, Prove: proveSigtermIgnored}

const handleSigterm = "handle SIGTERM in the program, start it with exec from a shell script, or run it under an init such as tini"

// proveSigtermIgnored explains a stop that is going to take its whole grace period, because the signal does nothing.
func proveSigtermIgnored(s evidence.Snapshot) (Cause, bool) {
	for name, p := range signalled(s) {
		if discardsSigterm(p) {
			return Cause{
				Summary: fmt.Sprintf("%s in container %s does not handle SIGTERM, and will be killed when the grace period ends in %s",
					p.Name, name, safetext.Duration(graceLeft(s))),
				Advice:   handleSigterm + "; no command mends that in a running pod",
				Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that SIGTERM is discarded", p.Ref()), PID: p.PID}},
				Step:     step.StopContainer,
			}, true
		}
	}
	return Cause{}, false
}

// discardsSigterm goes by the kernel's rule that PID 1 of a namespace gets only the signals that it handles.
func discardsSigterm(p evidence.Process) bool {
	return p.Sigterm == evidence.SignalIgnored || p.Sigterm == evidence.SignalDefault && p.NamespaceInit
}

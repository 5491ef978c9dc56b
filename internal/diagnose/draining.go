package diagnose

import (
	"cmp"
	"fmt"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

var draining = Kind{Code: "draining", Traits: Silent | Benign, Prove: proveDraining}

// signalledWithin is how long after a stop has begun the OCI runtime has sent the signal, or is there to be seen.
const signalledWithin = time.Second

// proveDraining explains a stop whose container gets its signal, and is using the time that it was granted.
func proveDraining(s evidence.Snapshot) (Cause, bool) {
	if cmp.Or(s.Host.At, s.Node.Now).Sub(cmp.Or(s.Call, s.Since)) < signalledWithin {
		return Cause{}, false
	}
	for name, p := range signalled(s) {
		if (p.Sigterm == evidence.SignalCaught || p.Sigterm == evidence.SignalBlocked) && !p.Stopped {
			return Cause{
				Summary: fmt.Sprintf("%s in container %s handles SIGTERM and is using its grace period, of which %s is left",
					p.Name, name, safetext.Duration(graceLeft(s))),
				Advice:   "wait, or see what it is finishing",
				Command:  kubectl(s, "logs", s.Pod.Name, "-c", name),
				Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that it takes SIGTERM", p.Ref()), PID: p.PID}},
				Step:     step.StopContainer,
			}, true
		}
	}
	return Cause{}, false
}

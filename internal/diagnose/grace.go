package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const handleSigterm = "handle SIGTERM in the program, start it with exec from a shell script, or run it under an init such as tini"

// proveSigtermIgnored explains a stop that is going to take its whole grace period, because the signal does nothing.
func proveSigtermIgnored(s evidence.Snapshot) (Cause, bool) {
	p, found := signalled(s, discardsSigterm)
	return Cause{
		Summary:  fmt.Sprintf("%s in %s does not handle SIGTERM, and will be killed when the grace period ends in %s", p.Name, containerOf(s, p), safetext.Duration(graceLeft(s))),
		Advice:   handleSigterm + "; no command mends that in a running pod",
		Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that SIGTERM is discarded", p.Ref()), PID: p.PID}},
		Step:     step.StopContainer,
	}, found
}

// discardsSigterm goes by the kernel's rule that PID 1 of a namespace gets only the signals that it handles.
func discardsSigterm(p evidence.Process) bool {
	return p.Sigterm == evidence.SignalIgnored || p.Sigterm == evidence.SignalDefault && p.NamespaceInit
}

// signalledWithin is how long after a stop has begun the OCI runtime has sent the signal, or is there to be seen.
const signalledWithin = time.Second

// proveDraining explains a stop whose container gets its signal, and is using the time that it was granted.
func proveDraining(s evidence.Snapshot) (Cause, bool) {
	p, found := signalled(s, func(p evidence.Process) bool {
		return (p.Sigterm == evidence.SignalCaught || p.Sigterm == evidence.SignalBlocked) && !p.Stopped
	})
	return Cause{
		Summary:  fmt.Sprintf("%s in %s handles SIGTERM and is using its grace period, of which %s is left", p.Name, containerOf(s, p), safetext.Duration(graceLeft(s))),
		Advice:   "wait, or see what it is finishing",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.ContainerName(p.ContainerID)),
		Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that it takes SIGTERM", p.Ref()), PID: p.PID}},
		Step:     step.StopContainer,
	}, found && cmp.Or(s.Host.At, s.Node.Now).Sub(cmp.Or(s.Call, s.Since)) >= signalledWithin
}

// graceLeft is how much is left of the grace period of a stop; not positive if there is no stop, or none is left.
func graceLeft(s evidence.Snapshot) time.Duration {
	switch {
	case s.Step == step.StopContainer && !s.Call.IsZero():
		return s.Granted - s.Node.Now.Sub(s.Call)
	case s.MayHide(step.StopContainer) && s.API != nil && s.API.DeletionTimestamp != nil:
		return s.API.DeletionTimestamp.Sub(s.Node.Now) // that is the end of the grace period
	}
	return 0
}

// signalled finds a main process that fits, has had SIGTERM and is within its grace period.
func signalled(s evidence.Snapshot, fits func(evidence.Process) bool) (evidence.Process, bool) {
	return find(s.Host.Processes, func(p evidence.Process) bool {
		name := s.ContainerName(p.ContainerID)
		return p.Head && p.Main && p.Dying == 0 && name != "" && graceLeft(s) > 0 && s.Concerns(p.ContainerID) && fits(p) && gotSigterm(s, name)
	})
}

// gotSigterm rules out a container with another stop signal, and one that may not have been signalled yet.
func gotSigterm(s evidence.Snapshot, name string) bool {
	hooks := evidence.HooksOf(evidence.SpecOf(s.API, name))
	if hooks.StopSignal != nil && *hooks.StopSignal != corev1.SIGTERM {
		return false
	}
	id, stage := stageSeen(s, name)
	switch stage = cmp.Or(stage, s.Stages[id]); {
	case slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool { return p.Verb == "kill" && p.ContainerID == id }):
		return false // the OCI runtime is still to send it
	case !s.Call.IsZero(), stage == evidence.Signalled:
		return true
	case evidence.IsInit(s.API, name):
		return false // a sidecar waits for its turn
	}
	return stage == evidence.PastPreStop || hooks.PreStop == nil && (stage == evidence.StageUnseen || stage == evidence.PastPostStart)
}

// Killed is the cause of a stop that took its whole grace period. during is what was found meanwhile, and may be nil.
func Killed(container string, grace time.Duration, during *Cause) Cause {
	summary := fmt.Sprintf("container %s did not exit within its grace period of %s and was killed", container, safetext.Duration(grace))
	cause := Cause{Code: Unknown, Traits: Symptom}
	advice := "make the container exit sooner on its stop signal, or raise terminationGracePeriodSeconds"
	if during != nil && during.Code != Unknown {
		cause = *during
	}
	switch cause.Code {
	case Unknown:
	case "sigterm-ignored":
		summary, advice = summary+", as it does not handle SIGTERM", handleSigterm
	case "draining":
		summary += ": it handled SIGTERM, but ran out of time"
		cause.Traits, advice = Silent, "make it finish sooner after SIGTERM, or raise terminationGracePeriodSeconds"
	default:
		summary, advice = summary+"; until then, "+cause.Summary, "find out what brought that about, so that the next stop is not held up"
	}
	// What was to be run while the container was there would now miss it, or hit a process that has taken its PID.
	cause.Summary, cause.OperatorAdvice, cause.Command = summary, "", ""
	cause.Advice = advice + "; there is no command, as the container is gone"
	cause.Evidence = append([]Fact{{Text: "StopContainer returned only after the time that the kubelet granted"}}, cause.Evidence...)
	return cause
}

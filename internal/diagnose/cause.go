// Package diagnose names the cause of a long step from evidence that the collectors gathered. It does no I/O.
package diagnose

import (
	"cmp"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

// These parts of a cause are public as they are.
type (
	Code     = view.Code
	Fact     = view.Fact
	Progress = view.Progress
)

// Unknown is the code of a step for which no cause is proven.
const Unknown Code = "unknown"

// A Kind is one cause: its code, what is true of it, and how it is proven. order.go has them all.
type Kind struct {
	Code   Code
	Traits Trait
	// Prove need not fill in Code or Traits. Any traits that it sets are added to the kind's.
	Prove func(evidence.Snapshot) (Cause, bool)
}

// A Trait is something that other packages ask about a cause. Traits combine with |.
type Trait uint

// The traits.
const (
	// Silent raises no event: the kubelet already reports it, or the pod is not stuck.
	Silent Trait = 1 << iota
	// Benign is Silent, and no fault at all.
	Benign
	// WastesGrace is Silent, but makes a stop take all the time that it was granted, which StepProgress tells.
	WastesGrace
	// Workload is the pod's own matter, so its events stay off the Node.
	Workload
	// WholeNode is also tried with no stuck pod, on a Snapshot whose Subject is zero.
	WholeNode
	// HoldsCall shows that the runtime is still at work on a call, even if its caller has left.
	HoldsCall
	// Hang names what the step waits for, which is a fault only once the step has taken too long.
	Hang
	// Provisional may give way to a deeper cause at the next inspection, so a first warning waits briefly for that.
	Provisional
	// Symptom says how a step fails and not why.
	Symptom
	// Guess is a step that nothing witnesses, and that may be a healthy pod's. It raises no event and sets no condition.
	Guess
	// Stalled is a step whose progress is measured, and has stopped.
	Stalled
	// Lasting is a fault that waiting will not mend.
	Lasting
	// Mismatch is a disagreement between the API server and the runtime, which has an event reason of its own.
	Mismatch

	// A cause sets the node's condition when it holds up the start of several pods, unless it has one of these.
	StallsNode           // always
	StallsNodeIfStarting // when it holds up the start of one pod
	NeverStallsNode
)

// Is reports whether the cause has any of the traits.
func (c Cause) Is(traits Trait) bool { return c.Traits&traits != 0 }

// AdviceForOperator is the advice for those who may see the node.
func (c Cause) AdviceForOperator() string { return cmp.Or(c.OperatorAdvice, c.Advice) }

// Cause says why a step takes so long.
//
// Summary and Advice reach the pod's users, so they name no host path, no PID, and no pod or image of another
// namespace. Those belong in Evidence and OperatorAdvice.
type Cause struct {
	Code    Code
	Traits  Trait
	Summary string // one clause, in lower case and with no full stop
	Advice  string
	// OperatorAdvice, if set, replaces Advice for those who may see the node.
	OperatorAdvice string
	// Command is for a shell, with the real names filled in and quoted. It ends OperatorAdvice; a kubectl command ends
	// Advice if that is all. Advice with no command says why there is none.
	Command string
	// WaitsFor, such as "a finalizer", is shown to people in place of a step's name that would mislead them.
	WaitsFor string
	// Deleting is set if the pod had been deleted when the cause was worded.
	Deleting bool
	// Container is the one at fault in a pod that is in no step.
	Container string
	// Evidence proves the cause, the most telling fact first.
	Evidence []Fact
	Chain    []view.Hop
	Quotes   []evidence.Quote
	Progress *Progress
	// Culprit is equal for pods that are held up by the same thing, such as one plugin, lock, mount or pull. It is
	// empty when the cause concerns this pod alone. It is compared, never shown.
	Culprit string
	// Volume is the pod's volume that the cause is about, if any.
	Volume string
	// RetriedWithin is how long it may take to prove the cause again, where a call proves it that no relay sees.
	RetriedWithin time.Duration
	// Step is the step that the evidence shows the pod to be in, and Since when it began; either may be unset. They
	// name a wait for which no call was seen.
	Step  step.Name
	Since time.Time
	// Part is the stretch of that step that is going on, such as one CNI plugin.
	Part string
}

// View is the cause as those who may see the node are told it. Only with logs are its quotes whole.
func (c Cause) View(logs bool) *view.Cause {
	return &view.Cause{
		Code: c.Code, Summary: c.Summary, Advice: c.AdviceForOperator(), Command: c.Command, Evidence: c.Evidence,
		Chain: c.Chain, Quotes: quoteViews(c.Quotes, logs), Failing: c.Is(Silent) && !c.Is(Benign), WaitsFor: c.WaitsFor, Lasting: c.Is(Lasting),
	}
}

// IsFault reports whether the cause says why a step cannot succeed, and not how it fails or gets on.
func (c Cause) IsFault() bool { return !c.Is(Symptom|Silent) && (c.Progress == nil || c.Is(Stalled)) }

// OfEarlierAttempt words a cause as past. A command for the node could by now hit another process.
func (c Cause) OfEarlierAttempt(found Cause) Cause {
	const between = "; that was in an earlier attempt"
	if c.Summary += between; found.Code == "cut-by-deadline" {
		c.Summary += ", which crilens cut"
	}
	if !strings.HasPrefix(c.Command, "kubectl ") {
		c.Command = ""
		c.OperatorAdvice = strings.TrimPrefix(c.Advice, "ask the node's operator to ") + "; there is no command until the next attempt shows more"
	}
	return c
}

package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// maxEvidence bounds a cause's facts. Seen has them all.
const maxEvidence = 12

// Explain returns the deepest cause that the snapshot proves, or Unknown with what was seen. A pod that runs is in no
// step, and only its status is judged.
func Explain(s evidence.Snapshot) Cause {
	if cause, unready := ExplainAtRest(s); unready {
		return cause
	}
	cause, proven := firstProven(kinds, withoutUnwitnessedPull(s))
	if !proven {
		cause = unknown(s)
	}
	cause = cause.withQuotes(s).withBusy(s)
	name := s.Step
	if s.MayHide(cause.Step) {
		name = cause.Step
	}
	if s.MayHide(cause.Step) && name.Is(step.Retried) && cause.Is(HoldsCall) {
		cause.RetriedWithin = evidence.RetryPause + reprovenWithin
	}
	if cause.Deleting = s.Deleting; s.Deleting && name.Is(step.HoldsDeletion) {
		cause.Summary += "; this holds up the pod's deletion"
	}
	return cause.sanitize()
}

// ExplainNode returns the problems of the whole node that are proven without any pod being stuck.
func ExplainNode(node *evidence.Node) []Cause {
	var causes []Cause
	for _, kind := range filter(kinds, func(k Kind) bool { return k.Traits&WholeNode != 0 }) {
		if cause, ok := firstProven([]Kind{kind}, evidence.Snapshot{Node: node}); ok {
			causes = append(causes, cause.sanitize())
		}
	}
	return causes
}

func firstProven(among []Kind, s evidence.Snapshot) (Cause, bool) {
	for _, kind := range among {
		if cause, ok := kind.Prove(s); ok {
			cause.Code, cause.Traits = kind.Code, cause.Traits|kind.Traits
			return cause, true
		}
	}
	return Cause{}, false
}

// Seen lists all the evidence in the snapshot, whether or not it proves anything.
func Seen(s evidence.Snapshot, logs bool) []Fact {
	runtime, kernel, pod := s.Node.Runtime, s.Node.Host.Kernel, s.InRuntime()
	facts := asFacts(when(runtime.Name != "", "runtime: "+runtime.Name+" "+runtime.Version), when(kernel != "", "kernel: "+kernel))
	for _, sandbox := range pod.Sandboxes {
		facts = append(facts, Fact{Text: fmt.Sprintf("sandbox %.12s: ready=%t, made %s ago",
			sandbox.ID, sandbox.Ready, safetext.Duration(s.Node.Now.Sub(sandbox.Created)))})
	}
	for _, c := range pod.Containers {
		facts = append(facts, Fact{Text: fmt.Sprintf("container %s (%.12s), attempt %d: %s, made %s ago",
			c.Name, c.ID, c.Attempt, c.State, safetext.Duration(s.Node.Now.Sub(c.Created)))})
	}
	return sanitize(slices.Concat(facts, attempts(s), logFacts(s, logs), pullFacts(s.Pull), allVolumeFacts(s.Volumes), resourceFacts(s.Node.Resources), hostFacts(s), stackFacts(s)))
}

func attempts(s evidence.Snapshot) []Fact {
	return asFacts(
		when(!s.Call.IsZero(), fmt.Sprintf("%s has been in flight for %s", s.Step, safetext.Duration(s.Node.Now.Sub(s.Call)))),
		when(s.LastError != "", "last error: "+s.LastError))
}

// sanitize bounds all text in a cause, so that no rule can forget to, and then completes its advice.
func (c Cause) sanitize() Cause {
	c.Summary, c.Advice, c.OperatorAdvice = safetext.Line(c.Summary, 600), safetext.Line(c.Advice, 300), safetext.Line(c.OperatorAdvice, 300)
	c.Evidence = sanitize(c.Evidence[:min(len(c.Evidence), maxEvidence)])
	for i, hop := range c.Chain {
		c.Chain[i].Text, c.Chain[i].Name = safetext.Message(hop.Text), safetext.Message(hop.Name)
	}
	return c.appendCommand()
}

// appendCommand ends the advice in the command, and says where to run that.
func (c Cause) appendCommand() Cause {
	switch {
	case c.Command == "" || safetext.Message(c.Command) != c.Command:
		c.Command = "" // one that is shortened or mended would be another command
	case !strings.HasPrefix(c.Command, "kubectl "):
		c.OperatorAdvice = c.AdviceForOperator() + " (on the node): " + c.Command
	case c.OperatorAdvice != "":
		c.OperatorAdvice += " (from anywhere): " + c.Command
	default:
		c.Advice += " (from anywhere): " + c.Command
	}
	return c
}

func sanitize(facts []Fact) []Fact {
	facts = slices.Clone(facts)
	for i, f := range facts {
		facts[i].Text, facts[i].Path = safetext.Message(f.Text), safetext.Message(f.Path)
	}
	return facts
}

package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/safetext"
	"github.com/crilens/crilens/internal/step"
)

// maxEvidence bounds a cause's facts. Seen has them all.
const maxEvidence = 12

// Explain returns the deepest cause that the snapshot proves, or Unknown with what was seen.
func Explain(s Snapshot) Cause {
	cause := unknown(s)
	for _, prove := range rules {
		if proven, ok := prove(s); ok {
			cause = proven
			break
		}
	}
	name := s.Step
	if !s.Node.Proxied && cause.Step != "" {
		name = cause.Step
	}
	switch name {
	case step.RunPodSandbox, step.PullQueue, step.PullImage, step.CreateContainer, step.StartContainer, step.PostStartHook:
		if s.Deleting {
			cause.Summary += "; this holds up the pod's deletion"
		}
	}
	return cause.harmless()
}

// ExplainNode returns the trouble of the whole node that is proven without any pod being stuck.
func ExplainNode(node *Node) []Cause {
	var causes []Cause
	for _, prove := range nodeRules {
		if cause, ok := prove(Snapshot{Node: node}); ok {
			causes = append(causes, cause.harmless())
		}
	}
	return causes
}

// Seen lists all the evidence in the snapshot, whether or not it proves anything.
func Seen(s Snapshot) []Fact {
	runtime := s.Node.Runtime
	var facts []Fact
	if runtime.Name != "" {
		facts = append(facts, Fact{Text: fmt.Sprintf("runtime: %s %s", runtime.Name, runtime.Version), Path: runtime.Socket})
	}
	if kernel := s.Node.Host.Kernel; kernel != "" {
		facts = append(facts, Fact{Text: "kernel: " + kernel})
	}
	pod := s.InRuntime()
	for _, sandbox := range pod.Sandboxes {
		facts = append(facts, Fact{Text: fmt.Sprintf("sandbox %.12s: ready=%t, made %s ago",
			sandbox.ID, sandbox.Ready, safetext.Duration(s.Node.Now.Sub(sandbox.Created)))})
	}
	for _, c := range pod.Containers {
		facts = append(facts, Fact{Text: fmt.Sprintf("container %s (%.12s), attempt %d: %s, made %s ago",
			c.Name, c.ID, c.Attempt, c.State, safetext.Duration(s.Node.Now.Sub(c.Created)))})
	}
	return harmless(slices.Concat(facts, attempts(s), s.Pull.facts(), s.Volumes.facts(), s.hostFacts()))
}

// Killed is the cause for a stop that took its whole grace period.
func Killed(container string, grace time.Duration) Cause {
	return Cause{
		Code:     SigtermIgnored,
		Summary:  fmt.Sprintf("container %s did not exit within its grace period of %s and was killed", container, safetext.Duration(grace)),
		Advice:   "make the container's first process exit on SIGTERM; a shell that starts it must use exec",
		Evidence: []Fact{{Text: "StopContainer returned only after the time that the kubelet granted"}},
	}
}

func unknown(s Snapshot) Cause {
	cause := Cause{
		Code:     Unknown,
		Summary:  "the runtime has not answered, and nothing that crilens can see shows why",
		Advice:   "ask the node's operator to run crilens explain --verbose for this pod",
		Evidence: slices.Concat(attempts(s), s.disagreements(), s.Node.Host.blindness(), s.Host.facts()),

		OperatorAdvice: "read the runtime's log; \"crilens explain --verbose\" prints all that was seen, for a bug report",
	}
	asleep := slices.IndexFunc(s.Host.Blocked, func(b BlockedThread) bool {
		_, inTheWay := s.blockedStep(b)
		return inTheWay && b.Asleep >= hangsAfter
	})
	switch {
	case asleep >= 0:
		cause.Summary = fmt.Sprintf("the %s is asleep in the kernel on one of the pod's files, for a reason that crilens does not recognise", s.Host.Blocked[asleep].Role)
		cause.OperatorAdvice = "look in the kernel stack for the filesystem, driver or scanner that holds the file"
	case !s.Call.IsZero():
	case s.LastError != "" && s.Step != step.KubeletWait:
		cause.Summary = "the last attempt failed, and the kubelet is yet to try again: " + quoteForPod(s.LastError)
		cause.Advice, cause.OperatorAdvice = "act on the error if it comes back", ""
	case s.Node.Proxied:
		cause.Summary = "the kubelet is making no call for this pod, and nothing that crilens can see shows why"
		cause.OperatorAdvice = "search the kubelet's log for the pod's name"
	default:
		cause.Summary = "nothing that can be seen without the proxy shows what the pod waits for"
		cause.OperatorAdvice = "search the kubelet's and the runtime's log for the pod's name"
	}
	return cause
}

func attempts(s Snapshot) []Fact {
	var facts []Fact
	if !s.Call.IsZero() {
		facts = append(facts, Fact{Text: fmt.Sprintf("%s has been in flight for %s", s.Step, safetext.Duration(s.Node.Now.Sub(s.Call)))})
	}
	if s.LastError != "" {
		facts = append(facts, Fact{Text: "last error: " + s.LastError})
	}
	return facts
}

// harmless bounds all text in a cause, so that no rule can forget to.
func (c Cause) harmless() Cause {
	c.Summary, c.Advice, c.OperatorAdvice = safetext.Line(c.Summary, 600), safetext.Line(c.Advice, 300), safetext.Line(c.OperatorAdvice, 300)
	c.Evidence = harmless(c.Evidence[:min(len(c.Evidence), maxEvidence)])
	return c
}

func harmless(facts []Fact) []Fact {
	facts = slices.Clone(facts)
	for i, f := range facts {
		facts[i].Text, facts[i].Path = safetext.Message(f.Text), safetext.Message(f.Path)
	}
	return facts
}

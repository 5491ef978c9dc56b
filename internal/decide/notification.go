package decide

import (
	"fmt"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
)

// Reason is an event's reason, and a public interface.
type Reason string

// The reasons.
const (
	StepProgress       Reason = "StepProgress"
	StepOverBudget     Reason = "StepOverBudget"
	StepFinished       Reason = "StepFinished"
	StatusMismatch     Reason = "StatusMismatch"
	DeadlineEnforced   Reason = "DeadlineEnforced"
	DeadlineWouldApply Reason = "DeadlineWouldApply"
	CallStillHeld      Reason = "CallStillHeld"
	NodeStalled        Reason = "NodeStalled"
	ProxyBypassed      Reason = "ProxyBypassed"
)

// Warning reports whether an event with this reason is a Warning.
func (r Reason) Warning() bool { return r != StepProgress && r != StepFinished }

// OverBudget reports whether the reason says that a step has passed its budget.
func (r Reason) OverBudget() bool { return r == StepOverBudget || r == StatusMismatch }

// Notification is something to tell. One with the same Reason, Pod, Step, Container and Topic updates the earlier event.
type Notification struct {
	Reason Reason
	// Pod is zero for news of the whole node.
	Pod       evidence.PodRef
	Step      step.Name
	Container string
	Topic     string
	Cause     diagnose.Code

	// ForPod is what the pod's users may read. ForNode may add host paths, PIDs and other namespaces.
	ForPod, ForNode string
	// PodOnly keeps it off the Node, unless the pod's namespace refuses it.
	PodOnly bool
	// Count is how often it has been told, this time included.
	Count int32
	// First is set on the first warning that a step has passed its budget.
	First bool
	// Update only brings a StepProgress up to date, and is not worth a line in the log.
	Update bool
	// Overrun is set on each such warning, and on a StepProgress.
	Overrun Overrun `json:",omitzero"`
}

// Overrun has the parts of what is said of a step that takes long, for programs.
type Overrun struct {
	// Container is set if the warning's text names one.
	Container string
	// Since is when the step began, less any time that does not count against its budget.
	Since           time.Time
	StartUnknown    bool
	Attempts        int
	Budget          time.Duration
	Summary, Advice string
	Progress        *diagnose.Progress
	// Command ends OperatorAdvice, and Advice if that is the same. The rest is only for those who may see the node.
	Command, OperatorAdvice string
	Evidence                []string
}

func overrun(c *timeline.Clock, cause diagnose.Cause, now time.Time) Overrun {
	o := Overrun{
		Container: namedContainer(c), Since: now.Add(-max(c.Failing(now), c.Ran(now))), StartUnknown: c.StartUnknown,
		Summary: cause.Summary, Progress: cause.Progress, Advice: cause.Advice, Command: cause.Command, OperatorAdvice: cause.AdviceForOperator(), Evidence: firstFacts(cause),
	}
	o.Budget, _ = c.Budget()
	if retried(c) {
		o.Attempts, o.StartUnknown = c.Attempts, true
	}
	return o
}

// about puts the step's cause after the headline, once for the pod's users and once for the node's.
func about(c *timeline.Clock, reason Reason, cause diagnose.Cause, headline string) Notification {
	text := fmt.Sprintf("%s: %s (%s)", headline, cause.Summary, cause.Code)
	return Notification{
		Reason: reason, Pod: c.Pod.Ref, Step: c.Step, Container: c.Container, Topic: topic(c.Last), Cause: cause.Code,
		ForPod: text + try(cause.Advice), ForNode: text + Details(cause),
		PodOnly: cause.Is(diagnose.Workload) || c.Step.Is(step.Workload) && cause.Code == diagnose.Unknown,
	}
}

// topic keeps the events of a start apart from those of the same step in a restart or the termination.
func topic(s *timeline.Step) string {
	if s.Phase == nil {
		return ""
	}
	return s.Phase.Trace.String()
}

// Details are a cause's first facts and its advice, for those who may see the node.
func Details(cause diagnose.Cause) string {
	facts := firstFacts(cause)
	if len(facts) == 0 {
		return try(cause.AdviceForOperator())
	}
	return ". Evidence: " + strings.Join(facts, "; ") + try(cause.AdviceForOperator())
}

func firstFacts(cause diagnose.Cause) (facts []string) {
	const shown = 3
	for _, fact := range cause.Evidence[:min(len(cause.Evidence), shown)] {
		facts = append(facts, safetext.Line(fact.Text, 200))
	}
	return facts
}

func try(advice string) string {
	if advice == "" {
		return ""
	}
	return ". Try: " + advice
}

func title(c *timeline.Clock) string {
	switch {
	case c.Last.Call != nil && c.Last.Call.FullMethod != "":
		return c.Last.Call.FullMethod
	case namedContainer(c) != "":
		return fmt.Sprintf("%s for container %s", c.Step, c.Container)
	}
	return string(c.Step)
}

// namedContainer is empty for a wait or a hook, whose cause names the container.
func namedContainer(c *timeline.Clock) string {
	if c.IsWait() || c.Step.Is(step.Hook) {
		return ""
	}
	return c.Container
}

func retried(c *timeline.Clock) bool { return c.Attempts > 1 && c.Step.Is(step.Lifecycle) }

// lasted says which time counts against the step's budget.
func lasted(c *timeline.Clock, now time.Time) string {
	if failing := c.Failing(now); failing > c.Ran(now) {
		return "has kept failing for " + duration(c, failing)
	}
	return "has run " + duration(c, c.Ran(now))
}

// age is the time since the step's first attempt began.
func age(c *timeline.Clock, now time.Time) string { return duration(c, now.Sub(c.Since)) }

func duration(c *timeline.Clock, d time.Duration) string {
	text := safetext.Duration(d.Truncate(min(time.Second, d)))
	if c.StartUnknown {
		text = "at least " + text
	}
	if retried(c) {
		text += fmt.Sprintf(" over %d attempts", c.Attempts)
	}
	return text
}

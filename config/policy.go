package config

import (
	"maps"
	"path"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// defaultCall is the key in budgets for every CRI method that has no entry of its own.
	defaultCall step.Name = "defaultCall"
	// never is a limit that is switched off.
	never time.Duration = -1
)

// Pod is what an override can match on.
type Pod struct {
	Namespace      string
	RuntimeHandler string
	Labels         map[string]string
}

// Policy is the budgets and deadlines that hold for one pod.
type Policy struct {
	// PullStall is how long a pull may stand still before it is cut. Zero means for ever.
	PullStall time.Duration
	// CancelOnDelete asks for a deleted pod's pull or postStart hook to be cut.
	CancelOnDelete bool
	// ReportOnly asks for cuts to be reported and not made.
	ReportOnly bool

	budgets, deadlines limits
}

type limits map[step.Name]time.Duration

func defaultPolicy() *Policy {
	budgets := limits{defaultCall: step.DefaultCallBudget}
	for _, row := range step.Table {
		if row.Budget != 0 {
			budgets[row.Name] = row.Budget
		}
	}
	return &Policy{deadlines: limits{}, budgets: budgets}
}

// Budget returns how long the named step may take before it is reported; ok is false if it never is.
//
// For StopContainer, ExecSync and PostStartHook, d counts from the end of the time that was granted. For PreStopHook,
// zero means the pod's grace period. A step that this build does not know gets the budget of an ordinary call.
func (p *Policy) Budget(name string) (d time.Duration, ok bool) {
	d, set := p.budgets[step.Name(name)]
	switch {
	case set:
	case step.Name(name) == step.PreStopHook:
		return 0, true
	case step.Name(name).Is(step.Endless):
		return 0, false
	default:
		d = p.budgets[defaultCall]
	}
	return max(d, 0), d != never
}

// Deadline returns how long the named step may take before it is cut; ok is false if it never is.
func (p *Policy) Deadline(name string) (d time.Duration, ok bool) {
	d = p.deadlines[step.Name(name)]
	return max(d, 0), d > 0
}

// with returns a copy of p with the changes applied.
func (p *Policy) with(c changes) *Policy {
	q := *p
	q.budgets, q.deadlines = maps.Clone(p.budgets), maps.Clone(p.deadlines)
	maps.Copy(q.budgets, c.budgets)
	maps.Copy(q.deadlines, c.deadlines)
	if c.pullStall != nil {
		q.PullStall = max(*c.pullStall, 0)
	}
	if c.cancelOnDelete != nil {
		q.CancelOnDelete = *c.cancelOnDelete
	}
	if c.reportOnly != nil {
		q.ReportOnly = *c.reportOnly
	}
	return &q
}

// changes are the budgets and enforce blocks as they were written: nil is what they do not mention.
type changes struct {
	budgets, deadlines         limits
	pullStall                  *time.Duration
	cancelOnDelete, reportOnly *bool
}

type override struct {
	match   match
	changes changes
	policy  *Policy
}

// match selects the pods that meet all of its conditions.
type match struct {
	namespaces     []string // patterns, of which one must fit
	runtimeHandler string
	labels         map[string]string
}

func (m *match) selects(pod Pod) bool {
	if !m.selectsInAnyNamespace(pod) {
		return false
	}
	return len(m.namespaces) == 0 || pod.Namespace != "" && slices.ContainsFunc(m.namespaces, func(pattern string) bool {
		ok, _ := path.Match(pattern, pod.Namespace) // patterns are checked when they are read
		return ok
	})
}

func (m *match) selectsInAnyNamespace(pod Pod) bool {
	for key, want := range m.labels {
		if got, ok := pod.Labels[key]; !ok || got != want {
			return false
		}
	}
	return m.runtimeHandler == "" || m.runtimeHandler == pod.RuntimeHandler
}

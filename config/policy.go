package config

import (
	"maps"
	"path"
	"slices"
	"time"

	"k8s.io/utils/ptr"

	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// defaultCall is the key in budgets for every CRI method that has no entry of its own.
	defaultCall step.Name = "defaultCall"
	// never is a limit that is switched off.
	never = limit(step.Never)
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

// A limit is a budget or a deadline: a positive duration, or never.
type limit time.Duration

type limits map[step.Name]limit

func defaultPolicy() *Policy {
	budgets := limits{defaultCall: limit(step.DefaultCallBudget)}
	for _, row := range step.Table {
		if row.Budget != 0 {
			budgets[row.Name] = limit(row.Budget)
		}
	}
	return &Policy{deadlines: limits{}, budgets: budgets}
}

// Budget returns how long the named step may take before it is reported; ok is false if it never is.
//
// For StopContainer, ExecSync and PostStartHook, d counts from the end of the time that was granted. For PreStopHook,
// zero means the pod's grace period. A step that this build does not know gets the budget of an ordinary call.
func (p *Policy) Budget(name string) (d time.Duration, ok bool) {
	budget, set := p.budgets[step.Name(name)]
	switch {
	case set:
	case step.Name(name) == step.PreStopHook:
		return 0, true
	case step.Name(name).Is(step.Endless):
		return 0, false
	default:
		budget = p.budgets[defaultCall]
	}
	return time.Duration(max(budget, 0)), budget != never
}

// Deadline returns how long the named step may take before it is cut; ok is false if it never is.
func (p *Policy) Deadline(name string) (d time.Duration, ok bool) {
	d = time.Duration(p.deadlines[step.Name(name)])
	return max(d, 0), d > 0
}

// with returns a copy of p with the changes applied.
func (p *Policy) with(c changes) *Policy {
	q := &Policy{
		PullStall:      max(time.Duration(ptr.Deref(c.Enforce.PullStall, limit(p.PullStall))), 0),
		CancelOnDelete: ptr.Deref(c.Enforce.CancelOnDelete, p.CancelOnDelete),
		ReportOnly:     ptr.Deref(c.Enforce.ReportOnly, p.ReportOnly),
		budgets:        maps.Clone(p.budgets),
		deadlines:      maps.Clone(p.deadlines),
	}
	maps.Copy(q.budgets, c.Budgets)
	maps.Copy(q.deadlines, c.Enforce.Deadlines)
	return q
}

// changes are the budgets and enforce blocks as they were written: nil is what they do not mention.
type changes struct {
	Budgets limits  `yaml:"budgets,omitempty"`
	Enforce enforce `yaml:"enforce,omitempty"`
}

type enforce struct {
	ReportOnly     *bool  `yaml:"reportOnly,omitempty"`
	Deadlines      limits `yaml:"deadlines,omitempty"`
	PullStall      *limit `yaml:"pullStall,omitempty"`
	CancelOnDelete *bool  `yaml:"cancelOnDelete,omitempty"`
}

type override struct {
	Match   match   `yaml:"match"`
	Changes changes `yaml:",inline"`
	policy  *Policy
}

// match selects the pods that meet all of its conditions.
type match struct {
	Namespaces     []string          `yaml:"namespaces,omitempty"` // patterns, of which one must fit
	RuntimeHandler string            `yaml:"runtimeHandler,omitempty"`
	Labels         map[string]string `yaml:"labels,omitempty"`
}

func (m *match) selects(pod Pod) bool {
	if !m.selectsInAnyNamespace(pod) {
		return false
	}
	return len(m.Namespaces) == 0 || pod.Namespace != "" && slices.ContainsFunc(m.Namespaces, func(pattern string) bool {
		ok, _ := path.Match(pattern, pod.Namespace) // patterns are checked when they are read
		return ok
	})
}

func (m *match) selectsInAnyNamespace(pod Pod) bool {
	for key, want := range m.Labels {
		if got, ok := pod.Labels[key]; !ok || got != want {
			return false
		}
	}
	return m.RuntimeHandler == "" || m.RuntimeHandler == pod.RuntimeHandler
}

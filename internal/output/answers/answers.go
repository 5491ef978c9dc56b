// Package answers puts together what status and explain say. It does no I/O.
package answers

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// Node is the state that the answers are read from.
type Node struct {
	Timeline *timeline.Timeline
	Findings *decide.Findings
	Health   *decide.Health
	// Traced is set when spans are exported, so that a trace's ID leads somewhere.
	Traced bool
	// APIStale is set while the API server is away.
	APIStale bool
	// Latest has the sockets and limits of the latest inspection.
	Latest evidence.Node
}

// Status lists the pods that are in a step or, with all, every pod that the node has.
func (n Node) Status(h view.Header, all bool) view.Status {
	status := view.Status{Header: h, NodeCauses: n.nodeCauses(h.Time), Pods: []view.Pod{}}
	for p := range n.Timeline.Pods() {
		row, _ := n.podView(p, h.Time, false)
		gone := row.State == evidence.PodGone
		if row.Step != "" || row.Cause != nil && !gone || row.State != evidence.PodRunning && !gone || all && (!gone || row.Finished) {
			status.Pods = append(status.Pods, row)
		}
	}
	rank := func(p view.Pod) int {
		return slices.Index([]bool{p.OverBudget, p.Step != "" || p.Cause != nil, true}, true)
	}
	slices.SortFunc(status.Pods, func(a, b view.Pod) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), a.Since.Compare(b.Since), cmp.Compare(a.Ref.String(), b.Ref.String()))
	})
	return status
}

// Basis is what an answer rests on. Recordings hold it.
type Basis struct {
	// Evidence is nil for a pod that has not been inspected.
	Evidence *evidence.Snapshot `json:"evidence,omitempty"`
	// Diagnosed is set if the answer's cause follows from Evidence, and InTime if it is too early to call the step hung.
	Diagnosed bool `json:"diagnosed,omitempty"`
	InTime    bool `json:"inTime,omitempty"`
}

// Explain returns a *view.NoSuchPod if name is not that of exactly one pod.
func (n Node) Explain(h view.Header, name string, detail view.Detail) (view.Explanation, Basis, error) {
	p, err := n.find(name)
	if err != nil {
		return view.Explanation{}, Basis{}, err
	}
	pod, basis := n.podView(p, h.Time, detail.Logs)
	pod.Timeline = StepViews(p.Steps(), h.Time)
	if n.Traced {
		pod.TraceID = p.Trace().String()
	}
	if detail.Verbose && basis.Evidence != nil {
		pod.Seen = diagnose.Seen(*basis.Evidence, detail.Logs)
	}
	if killed := n.Findings.Killed(p); killed != nil && pod.Cause == nil {
		pod.Cause, basis.Diagnosed = killed.View(false), false
	}
	return view.Explanation{Header: h, Pod: pod}, basis, nil
}

func (n Node) podView(p *timeline.Pod, now time.Time, logs bool) (v view.Pod, basis Basis) {
	v = view.Pod{Ref: p.Ref, State: p.State(), Finished: p.Finished()}
	c := p.Current(now)
	if (v.State == evidence.PodRunning || v.Finished) && (c == nil || (!c.Step.Is(step.Lifecycle) || c.Step == step.Readiness) && !c.Over(now)) {
		// It has no step, so this is worked out only when asked.
		seen := evidence.Snapshot{Subject: evidence.Subject{Pod: p.Ref, API: p.API, Stopped: p.Stopped}, Limits: n.Latest.Limits[p.Ref.UID]}
		seen.Node = &evidence.Node{Now: now, APIStale: n.APIStale, Sockets: n.Latest.Sockets}
		if cause, unready := diagnose.ExplainAtRest(seen); unready {
			return WithCause(v, cause, false, logs), Basis{Evidence: &seen, Diagnosed: true}
		}
	}
	f := n.Findings.Of(c)
	if f.Cause != nil {
		basis = Basis{Evidence: &f.Seen, InTime: c.InTime(now)}
	}
	// A poll or a probe is no news until it is slow.
	if c == nil || !c.Over(now) && len(c.Open) > 0 && !c.Open[0].Noteworthy(now) {
		return v, basis
	}
	v.Step, v.Container, v.Since, v.StartUnknown, v.Attempts, v.OverBudget = c.Step, c.Container, c.Since, c.StartUnknown, c.Attempts, c.Over(now)
	if v.StepID = c.ID; c.Attempts > 1 {
		v.RanSeconds = c.Ran(now).Round(time.Millisecond).Seconds()
	}
	if budget, ok := c.Budget(); ok {
		v.BudgetSeconds = budget.Seconds()
	}
	// Nor is it news that a step which has only just begun has no cause.
	if f.Cause == nil || f.Cause.Code == diagnose.Unknown && !v.OverBudget && now.Sub(c.Since) < time.Second {
		return v, basis
	}
	basis.Diagnosed = f.Current()
	return WithCause(v, *f.Cause, basis.InTime, logs), basis
}

// WithCause says what holds the pod up or, while that is no fault yet, only what it is doing.
func WithCause(v view.Pod, cause diagnose.Cause, inTime, logs bool) view.Pod {
	if cause.Is(diagnose.Hang) && inTime || v.Step == "" && cause.Is(diagnose.Benign) {
		v.Doing = cause.Summary
		return v
	}
	if v.Cause, v.Progress = cause.View(logs), cause.Progress; v.Step == "" {
		v.Container, v.Since = cause.Container, cause.Since
	}
	return v
}

// StepViews returns a bar for each step. One that has not ended runs until now.
func StepViews(all []*timeline.Step, now time.Time) []view.Step {
	var steps []view.Step
	for _, s := range all {
		end := s.End
		if end.IsZero() {
			end = now
		}
		v := view.Step{
			Step: s.Name, Container: s.Container, Start: s.Start, Seconds: end.Sub(s.Start).Round(time.Microsecond).Seconds(),
			StartUnknown: s.StartUnknown, Outcome: s.Outcome, Error: s.Error, Unaccounted: s.Unaccounted(),
		}
		for _, part := range s.Parts(end) {
			v.Parts = append(v.Parts, view.Part{Name: part.Name, Start: part.Start, Seconds: part.End.Sub(part.Start).Round(time.Millisecond).Seconds()})
		}
		steps = append(steps, v)
	}
	return steps
}

// nodeCauses has the node's stalls, and the calls about the whole node that are over their budgets.
func (n Node) nodeCauses(now time.Time) []view.NodeCause {
	causes, shown := []view.NodeCause{}, map[diagnose.Code]bool{}
	for _, s := range n.Health.Stalls(now) {
		v := view.NodeCause{Cause: *s.Cause.View(false), Step: s.Step(), Since: s.Since}
		for _, c := range s.Clocks {
			v.Pods = append(v.Pods, c.Pod.Ref)
		}
		causes, shown[s.Cause.Code] = append(causes, v), s.WholeNode
	}
	for c := range n.Timeline.Clocks() {
		if cause := n.Findings.Of(c).Reported(); c.Pod.Ref.UID == "" && c.Over(now) && !shown[cause.Code] {
			causes = append(causes, view.NodeCause{Cause: *cause.View(false), Step: c.Step, StepID: c.ID, Since: c.Since})
		}
	}
	return causes
}

// find resolves NAMESPACE/POD, POD or a UID. A name means the newest pod that has it.
func (n Node) find(name string) (*timeline.Pod, error) {
	var found []*timeline.Pod
	for _, p := range n.known() {
		if name == p.Ref.UID || p.API != nil && name == string(p.API.UID) {
			return p, nil
		} else if name == p.Ref.Name || name == p.Ref.String() {
			found = append(found, p)
		}
	}
	// Pods that are gone count only if no other has the name.
	if live := slices.DeleteFunc(slices.Clone(found), func(p *timeline.Pod) bool { return p.State() == evidence.PodGone && !p.Finished() }); len(live) > 0 {
		found = live
	}
	if len(found) == 0 {
		return nil, &view.NoSuchPod{Name: safetext.Name(name), Near: n.near(safetext.Name(name)), Unsure: n.APIStale}
	}
	if err := checkUnambiguous(name, found, func(p *timeline.Pod) string { return p.Ref.String() }); err != nil {
		return nil, err
	}
	return slices.MaxFunc(found, func(a, b *timeline.Pod) int { return a.Born().Compare(b.Born()) }), nil
}

// known leaves out, while the API server cannot be read, the pods of which only a dead sandbox tells. Such a pod may be
// gone, or may have yet to be started again, as after a boot.
func (n Node) known() []*timeline.Pod {
	return slices.DeleteFunc(slices.Collect(n.Timeline.Pods()), func(p *timeline.Pod) bool {
		return n.APIStale && p.State() == evidence.PodGone && p.API == nil && len(p.Phases) == 0
	})
}

// checkUnambiguous returns a *view.NoSuchPod if the pods that match what was asked have different full names.
func checkUnambiguous[Pod any](asked string, pods []Pod, fullName func(Pod) string) error {
	var names []string
	for _, p := range pods {
		names = append(names, fullName(p))
	}
	slices.Sort(names)
	if names = slices.Compact(names); len(names) > 1 {
		return &view.NoSuchPod{Name: safetext.Name(asked), Ambiguous: true, Near: names[:min(len(names), 10)]}
	}
	return nil
}

// near suggests up to three pods, the closest first.
func (n Node) near(name string) []string {
	bare := name[strings.LastIndex(name, "/")+1:]
	distance := map[string]int{}
	for _, p := range n.known() {
		if resembles(bare, p.Ref.Name) {
			distance[p.Ref.String()] = levenshtein.ComputeDistance(bare, p.Ref.Name) + levenshtein.ComputeDistance(name, p.Ref.String())
		}
	}
	names := slices.SortedFunc(maps.Keys(distance), func(a, b string) int { return cmp.Or(cmp.Compare(distance[a], distance[b]), cmp.Compare(a, b)) })
	return names[:min(len(names), 3)]
}

// resembles reports whether typed is a slip of the finger away from a pod's name, is the start or a whole part of it,
// or differs only in the random suffix that a controller gives its pods.
func resembles(typed, pod string) bool {
	const randomSuffix = len("-x2k4p")
	typed = strings.ToLower(typed)
	slips, length := levenshtein.ComputeDistance(typed, pod), max(len(typed), len(pod))
	swapped := slips == 2 && slices.Equal(slices.Sorted(slices.Values([]byte(typed))), slices.Sorted(slices.Values([]byte(pod))))
	if swapped {
		slips = 1
	}
	stem := len(pod) - randomSuffix
	return slips == 0 || slips == 1 && length >= 3 || slips == 2 && length >= 8 ||
		len(typed) >= 3 && strings.HasPrefix(pod, typed) || strings.Contains("-"+pod+"-", "-"+typed+"-") ||
		len(typed) == len(pod) && stem > 0 && pod[stem] == '-' && strings.HasPrefix(typed, pod[:stem+1])
}

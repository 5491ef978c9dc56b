package decide

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

const (
	// A problem is announced once it has outlasted a restart of the runtime. Pods that have passed their budgets have
	// waited already, and only get time to gather.
	lasting, gathering = 10 * time.Second, 2 * time.Second
	// updateGap is the least time between two events for the same problem.
	updateGap = 30 * time.Second
	// relearning is how long a new observer may need to prove again what its predecessor knew, such as a stalled pull.
	relearning = 45 * time.Second
)

// Verdict says whether new pods can start. The node's condition and its metric both repeat it.
type Verdict struct {
	// Absent removes the condition, when crilens cannot tell.
	Absent bool
	// Cause is empty while pods can start.
	Cause   diagnose.Code
	Message string
}

// Health is the state of the node. It is not safe for concurrent use.
type Health struct {
	Route Route
	// Runtime is from the latest inspection.
	Runtime evidence.Runtime

	timeline *timeline.Timeline
	findings *Findings
	// proven has the causes that stand and need no stuck pod.
	proven    []Stall
	announced map[stallKey]*announcement
	// sandboxMade and containerMade are when the runtime last made one that then ran.
	sandboxMade, containerMade time.Time
	// started is when Check was first called.
	started time.Time
	// verdict is nil until this observer has taken the condition over.
	verdict *Verdict
}

// announcement is what has been said of a stall that is going on.
type announcement struct {
	noticed, at time.Time
	pods        int
	count       int32
}

// NewHealth returns the health of the node with that timeline.
func NewHealth(t *timeline.Timeline, findings *Findings) *Health {
	return &Health{timeline: t, findings: findings}
}

// Note takes in what an inspection, begun at that time, found of the whole node.
func (h *Health) Note(runtime evidence.Runtime, causes []diagnose.Cause, at time.Time) {
	before := h.proven
	h.Runtime, h.proven = runtime, nil
	for _, cause := range causes {
		s := Stall{Cause: cause, Since: at, WholeNode: true}
		if i := slices.IndexFunc(before, func(b Stall) bool { return b.Cause.Code == cause.Code }); i >= 0 {
			s.Since = before[i].Since
			before = slices.Delete(before, i, i+1)
		}
		h.proven = append(h.proven, s)
	}
	for _, missed := range before {
		if missed.hold.outlastsMiss(at) {
			h.proven = append(h.proven, missed)
		}
	}
	for uid, listed := range runtime.Pods {
		h.noteStarts(h.timeline.Pod(uid), listed)
	}
}

// noteStarts goes by the runtime's lists and not by calls, so that it learns the same in both modes, and after a reload.
func (h *Health) noteStarts(pod *timeline.Pod, listed *evidence.RuntimePod) {
	// A pod on the host's network runs no CNI plugin, and so shows nothing about the others' sandboxes.
	podNetwork := pod != nil && pod.API != nil && !pod.API.Spec.HostNetwork
	for _, s := range listed.Sandboxes {
		ran := s.Ready || slices.ContainsFunc(listed.Containers, func(c evidence.Container) bool { return c.SandboxID == s.ID })
		if podNetwork && ran && s.Created.After(h.sandboxMade) {
			h.sandboxMade = s.Created
		}
	}
	for _, c := range listed.Containers {
		// One that has exited may have failed to start.
		if c.State == evidence.Running && c.Created.After(h.containerMade) {
			h.containerMade = c.Created
		}
	}
}

// Unhealthy reports whether there are signs of a problem that belongs to no step.
func (h *Health) Unhealthy(now time.Time) bool {
	quiet := h.Route.Proxied(now) && now.Sub(h.Route.relist) > FirstAfter
	return quiet || len(h.proven) > 0 || h.Runtime.Down != "" || h.Runtime.Silent > 0
}

// Idle reports whether no step is going on, but for back-offs and for polls and probes that are in time, and nothing is
// wrong with the node.
func (h *Health) Idle(now time.Time) bool {
	return h.calm(now, func(*timeline.Clock) bool { return false })
}

// Steady is Idle, but for steps that have long stood still. The observer can then take its news at step.RestPace.
func (h *Health) Steady(now time.Time) bool {
	return h.calm(now, func(c *timeline.Clock) bool { return !c.Live(now) || steady(c, h.findings.Of(c), now) })
}

func (h *Health) calm(now time.Time, except func(*timeline.Clock) bool) bool {
	for c := range h.timeline.Clocks() {
		if !awaitsNothing(c, now) && !except(c) {
			return false
		}
	}
	return !h.Unhealthy(now)
}

// Check returns the events that are due for the Node, and the verdict. That is nil while an earlier observer's stands.
func (h *Health) Check(now time.Time) (due []Notification, condition *Verdict) {
	announced, verdict := map[stallKey]*announcement{}, Verdict{}
	for _, s := range h.Stalls(now) {
		a := cmp.Or(h.announced[s.key()], &announcement{noticed: now})
		announced[s.key()] = a
		if age := now.Sub(a.noticed); age < gathering || s.WholeNode && age < lasting || a.count == 0 && s.hold.fading() {
			continue
		}
		text := s.describe()
		if since := now.Sub(a.at); since >= Refresh || since >= updateGap && len(s.Clocks) != a.pods {
			a.at, a.pods = now, len(s.Clocks)
			a.count++
			due = append(due, Notification{
				Reason: NodeStalled, Topic: fmt.Sprint(s.key()), Cause: s.Cause.Code, Count: a.count,
				ForNode: text + Details(s.Cause),
			})
		}
		if verdict.Cause == "" && h.stopsStarts(s) {
			verdict = Verdict{Cause: s.Cause.Code, Message: text}
		}
	}
	h.announced, h.started = announced, cmp.Or(h.started, now)

	switch age := now.Sub(h.started); {
	case h.Route.bypassed(now), !h.Route.watched(now) && min(age, now.Sub(h.Route.connected)) > relearning:
		h.verdict = &Verdict{Absent: true}
	case !h.Route.watched(now): // the verdict outlasts a restart of the kubelet
	case h.verdict != nil, verdict.Cause != "", age > relearning, age > Lead && h.Idle(now):
		h.verdict = &verdict
	}
	return due, h.verdict
}

// Relearning reports whether a step began before this observer did, which may still have to find it stuck.
func (h *Health) Relearning(c *timeline.Clock, now time.Time) bool {
	return now.Sub(h.started) < relearning && (c.StartUnknown || c.Since.Before(h.started))
}

// stopsStarts reports whether the stall keeps any new pod from starting, while the node still looks Ready.
func (h *Health) stopsStarts(s Stall) bool {
	starting := slices.DeleteFunc(slices.Clone(s.Clocks), func(c *timeline.Clock) bool {
		return !c.Step.Is(step.Starts) || c.Step.Is(step.Workload)
	})
	switch {
	case s.Cause.Is(diagnose.StallsNode):
		return true
	case s.Cause.Is(diagnose.StallsNodeIfStarting):
		return len(starting) > 0
	case s.Cause.Is(diagnose.NeverStallsNode) || len(starting) < several:
		return false
	}
	// If another pod has got further since the last of these began to wait, the fault is not the whole node's.
	last := starting[len(starting)-1]
	if last.Step == step.RunPodSandbox {
		return !h.sandboxMade.After(last.Since)
	}
	return !h.containerMade.After(last.Since)
}

package timeline

import (
	"iter"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// Pod is one pod's timeline, and the record of what was seen of it. waits.go derives its step from that record.
type Pod struct {
	// Ref is zero for the stand-in that holds the calls about the whole node.
	Ref evidence.PodRef
	// API is the API server's latest copy, kept after the pod was removed; nil if there is none.
	API *corev1.Pod
	// Deleted is when the pod's deletion was asked for; zero if it was not.
	Deleted time.Time
	// Phases are the latest ones, oldest first.
	Phases []*Phase

	config  *config.Config
	policy  *config.Policy
	handler string
	labels  map[string]string

	removed      bool // the API server no longer has it
	forceDeleted bool // it was removed while it still had volumes in use, and they have not been seen to be gone
	started      bool // it has been Ready, or has succeeded
	gone         bool // it has left the node, and is in Timeline.gone
	// scheduled is when a scheduler gave it its node, by the control plane's clock; zero if none did.
	scheduled time.Time
	// absenceChecked is when a live read was last asked for, to see whether the API server has it.
	absenceChecked time.Time

	sandbox    sandbox
	containers map[string]*container // the latest attempt of each, by name
	// Stopped has the IDs of the latest containers that the kubelet was seen to stop.
	Stopped  []string
	vanished []string
	ids      []string
	// lastProgress is when the runtime last created a sandbox or a container of the pod.
	lastProgress time.Time

	phase  *Phase // nil when the pod is at rest
	wait   *Step  // the wait that is going on
	calls  []*Step
	clocks []*Clock
	// last is the latest lifecycle call to have ended, and lastStart the latest call of a start to have begun.
	last, lastStart *Step
	// startEnded is when the latest step of a start ended.
	startEnded time.Time
	// writtenUntil is the time up to which the pod's steps are recorded. It is zero until one has been seen.
	writtenUntil time.Time
}

// sandbox is the latest that was seen of the pod's sandbox, by any source.
type sandbox struct {
	id    string
	ready bool
	// failure is the error of the latest call that failed to start the pod in it.
	failure string
}

// Policy is the pod's budgets and deadlines.
func (p *Pod) Policy() *config.Policy {
	if p.policy == nil {
		p.policy = p.config.For(config.Pod{Namespace: p.Ref.Namespace, RuntimeHandler: p.handler, Labels: p.labels})
	}
	return p.policy
}

// setMatchFields sets what the config's overrides match on. The API server's labels are the current ones; a sandbox has
// those of its start.
func (p *Pod) setMatchFields(handler string, labels map[string]string) {
	if p.API == nil && labels != nil {
		p.labels = labels
	}
	p.handler, p.policy = handler, nil
}

// State says where the pod is in its life.
func (p *Pod) State() evidence.PodState {
	switch {
	case p.gone, p.Finished() && p.phase == nil:
		return evidence.PodGone
	case p.removed:
		return evidence.PodOrphaned
	case p.phase == nil, p.phase.Kind == Debug, p.awaitsReadiness():
		return evidence.PodRunning
	case p.phase.Kind == Termination:
		return evidence.PodStopping
	}
	return evidence.PodStarting
}

// Finished reports whether the pod ran to its end and has not been deleted.
func (p *Pod) Finished() bool { return !p.deleting() && p.terminal() }

// Current is the clock of the step that holds the pod up; nil if it is at rest and no poll or probe is in flight.
func (p *Pod) Current(now time.Time) *Clock {
	var current *Clock
	for _, c := range p.clocks {
		if c.Live(now) && (current == nil || c.showsBefore(current, now)) {
			current = c
		}
	}
	return current
}

// Clocks yields the pod's running clocks.
func (p *Pod) Clocks() iter.Seq[*Clock] { return slices.Values(p.clocks) }

// InAPI reports whether the API server still has the pod.
func (p *Pod) InAPI() bool { return p.API != nil && !p.removed }

// Steps returns the latest phase's steps in order of their start, after those of a phase that it interrupted.
func (p *Pod) Steps() []*Step {
	n := len(p.Phases)
	if n > 1 && p.Phases[n-2].Interrupted {
		return StepsOf(p.Phases[n-2:]...)
	}
	return StepsOf(p.Phases[max(n-1, 0):]...)
}

// StepsOf returns the steps of the phases in order of their start.
func StepsOf(phases ...*Phase) (steps []*Step) {
	for _, phase := range phases {
		if s := phase.Scheduling(); s != nil {
			steps = append(steps, s)
		}
		steps = append(steps, phase.Steps...)
	}
	slices.SortStableFunc(steps, func(a, b *Step) int { return a.Start.Compare(b.Start) })
	return steps
}

// Born is the earliest time at which the pod is known to have existed.
func (p *Pod) Born() time.Time {
	switch {
	case p.API != nil:
		// The API's times are whole seconds, within which a name can be used again.
		if born := p.API.CreationTimestamp.Time; p.removed || p.deleting() {
			return born
		}
		return p.API.CreationTimestamp.Add(time.Second - 1)
	case len(p.Phases) > 0:
		return p.Phases[0].Start
	}
	return p.lastProgress
}

func (p *Pod) deleting() bool { return !p.Deleted.IsZero() }

func (p *Pod) terminal() bool { return p.API != nil && evidence.Finished(p.API) }

func (p *Pod) static() bool { return p.API != nil && isMirror(p.API) }

func (p *Pod) running() int {
	n := 0
	for _, c := range p.containers {
		if c.runs() {
			n++
		}
	}
	return n
}

// onNode reports whether anything of the pod runs, or is being worked on.
func (p *Pod) onNode() bool { return p.sandbox.ready || p.running() > 0 || len(p.calls) > 0 }

// current returns the container, unless it is left over from an earlier sandbox.
func (p *Pod) current(name string) *container {
	if c := p.containers[name]; c != nil && (c.sandboxID == "" || p.sandbox.id == "" || c.sandboxID == p.sandbox.id) {
		return c
	}
	return nil
}

func (p *Pod) everStarted() bool {
	for _, c := range p.containers {
		if c.state() != evidence.Created {
			return true
		}
	}
	return false
}

func (p *Pod) ephemeral(name string) bool {
	return p.API != nil && slices.ContainsFunc(p.API.Spec.EphemeralContainers, func(c corev1.EphemeralContainer) bool { return c.Name == name })
}

func (p *Pod) grace() time.Duration {
	seconds := int64(corev1.DefaultTerminationGracePeriodSeconds)
	switch {
	case p.API == nil:
	case p.API.DeletionGracePeriodSeconds != nil && *p.API.DeletionGracePeriodSeconds > 0:
		seconds = *p.API.DeletionGracePeriodSeconds
	case p.API.Spec.TerminationGracePeriodSeconds != nil:
		seconds = *p.API.Spec.TerminationGracePeriodSeconds
	}
	return wholeSeconds(seconds)
}

// wholeSeconds keeps an absurd number in a spec from overflowing.
func wholeSeconds(n int64) time.Duration { return time.Duration(min(max(n, 0), 1<<31)) * time.Second }

func isExec(hook *corev1.LifecycleHandler) bool { return hook != nil && hook.Exec != nil }

func declaredSleep(hook *corev1.LifecycleHandler) time.Duration {
	if hook.Sleep == nil {
		return 0
	}
	return wholeSeconds(hook.Sleep.Seconds)
}

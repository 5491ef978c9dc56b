package timeline

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/traceid"
)

// watchLag is how late a watch event may arrive and still count as seen when it happened. The API's times are whole
// seconds.
const watchLag = 3 * time.Second

// reconcile makes the pod's open phase and wait agree with its state.
func (t *Timeline) reconcile(p *Pod, at time.Time) {
	at = later(at, p.writtenUntil)
	w := t.waitOf(p, at)
	// A call explains the time, unless it belongs to a start that a deletion has overtaken, or runs beside a hook.
	if p.deleting() && (w != wait{} || p.phase != nil) {
		t.terminateAt(p, w, at)
	}
	busy := slices.ContainsFunc(p.calls, func(s *Step) bool { return s.Phase == p.phase || p.phase == nil })
	switch {
	case busy && w.name != step.PreStopHook:
		t.endWait(p, at)
	case w == wait{} && len(p.calls) > 0:
		t.beginWait(p, wait{name: step.KubeletWait}, at)
	case w == wait{}:
		t.leavePhase(p, at)
		t.stopIdleClocks(p, at, (*Clock).IsWait)
	default:
		t.beginWait(p, w, at)
	}
	t.setGone(p, p.phase == nil && p.wait == nil && !p.sandbox.ready && p.running() == 0 && (p.API == nil || p.removed))
}

// terminateAt opens the termination of a deleted pod, from the time of the deletion if that was not witnessed.
func (t *Timeline) terminateAt(p *Pod, w wait, at time.Time) {
	if p.phase != nil && p.phase.Kind == Termination {
		return
	}
	if p.wait != nil && p.wait.basis == w {
		// The same step goes on, now holding up the deletion: it keeps its clock.
		t.endWait(p, at)
	}
	since, startUnknown := t.waitStart(p, at)
	t.terminate(p, at)
	if startUnknown {
		p.phase.Start, p.phase.StartUnknown = since, true
	}
}

func (t *Timeline) beginWait(p *Pod, w wait, at time.Time) {
	if p.wait != nil && p.wait.basis == w {
		return
	}
	since, startUnknown := t.waitStart(p, at)
	since = later(since, t.Booted) // no step outlasts a reboot
	if p.wait != nil && p.wait.basis.unknown && !w.restart {
		// The spec has arrived, and tells what the gap is.
		since = p.wait.Start
		t.endWait(p, since)
	}
	t.endWait(p, at)
	t.stopIdleClocks(p, at, func(c *Clock) bool { return c.IsWait() && c.Last.basis != w })
	saved, inherited := t.inheritedWait(p, w)
	if inherited {
		since, startUnknown = saved.Since, saved.StartUnknown
	}

	uid := p.Ref.UID
	switch {
	case w.restart:
		t.enterPhase(p, Restart, traceid.Restart(uid, w.container, w.attempt), at)
	case p.phase != nil, w.status:
	case p.API != nil && p.API.Status.Phase == corev1.PodRunning:
		t.enterPhase(p, Restart, traceid.Restart(uid, w.container, p.restarts()+1), at)
	default:
		t.enterPhase(p, Start, traceid.Start(uid), since)
		p.phase.StartUnknown = p.phase.StartUnknown || startUnknown
	}

	s := &Step{
		Pod: p, Name: w.name, Container: w.container, SandboxID: p.sandbox.id, Image: w.image, Granted: w.granted,
		Start: since, StartUnknown: startUnknown, basis: w, callsHidden: len(t.hidden) > 0 && !w.status,
	}
	if c := p.current(w.container); c != nil {
		s.ContainerID = c.id
	}
	if p.phase != nil {
		p.phase.add(s)
		p.phase.hasNewSteps = p.phase.hasNewSteps || !w.unknown && !t.replaying
	}
	p.wait, p.writtenUntil = s, at
	// Without a budget, readiness is the pod's own matter, and is not inspected.
	if _, budgeted := p.Policy().Budget(string(step.Readiness)); w.unknown || w.name == step.Readiness && !budgeted {
		p.writtenUntil = since
		return
	}
	if t.beginAttempt(s, at); inherited {
		t.resume(s, saved)
	} else if w.name == step.PreStopHook {
		s.Clock.Since = p.stopBegan() // beside any other container's
	}
}

// waitStart is when a wait that is noticed now began. For a pod that was already stuck when it was first seen, that is
// the last time that the API or the runtime shows it to have moved.
func (t *Timeline) waitStart(p *Pod, now time.Time) (since time.Time, startUnknown bool) {
	if !p.writtenUntil.IsZero() || p.API == nil {
		return now, p.writtenUntil.IsZero() && p.removed
	}
	switch status := p.API.Status; {
	case p.deleting():
		since = p.Deleted
	case status.Phase != corev1.PodPending || evidence.Initializing(p.API) && p.running() > 0 && p.pastInit():
		return now, true
	case status.StartTime == nil && !t.hides(step.RunPodSandbox):
		return now, false
	case status.StartTime == nil: // The kubelet has not admitted it, and a snapshot is too short to see that last.
		since = p.API.CreationTimestamp.Time
		for _, c := range status.Conditions {
			if c.Type == corev1.PodScheduled {
				since = later(since, c.LastTransitionTime.Time)
			}
		}
	default:
		since = later(status.StartTime.Time, p.lastProgress)
	}
	if now.Sub(since) < watchLag {
		return now, false
	}
	return since, true
}

func (p *Pod) pastInit() bool {
	return slices.ContainsFunc(p.API.Spec.Containers, func(c corev1.Container) bool { return p.current(c.Name) != nil })
}

// restarts counts those of all the pod's containers.
func (p *Pod) restarts() (n uint32) {
	for _, c := range p.containers {
		n += c.attempt
	}
	return n
}

// outcomeOf says how a wait has ended. Of a hook that makes no call, what became of its container tells.
func (p *Pod) outcomeOf(s *Step, at time.Time) step.Outcome {
	c := p.containers[s.Container]
	switch {
	case s.Name == step.PostStartHook && !p.deleting() && c != nil && (!c.runs() || c.stopCalled || c.stage >= evidence.InPreStop):
		return step.Error
	case s.Name == step.Readiness && !evidence.Ready(p.API):
		return step.Canceled
	case s.Name == step.PreStopHook && s.Granted < p.grace() && at.Sub(p.stopBegan()) >= p.grace()-hookMargin:
		return step.Timeout
	}
	return step.OK
}

// endWait leaves the wait's clock running, as the same wait may resume after a call that changes nothing.
func (t *Timeline) endWait(p *Pod, at time.Time) {
	s := p.wait
	if s == nil {
		return
	}
	p.wait = nil
	s.End, s.Outcome, s.Replayed = later(at, s.Start), p.outcomeOf(s, at), t.replaying
	if s.Clock != nil {
		s.Clock.Open = nil
	}
	if s.End.Sub(s.Start) >= time.Millisecond {
		t.listener.StepEnded(s)
	} else if s.Phase != nil {
		s.Phase.remove(s)
	}
}

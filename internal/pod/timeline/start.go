package timeline

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// A start runs from the pod's creation until it is first Ready. This file has its two ends, which only the API server shows.

// Scheduling is the time before the pod had a node; nil unless the phase is a start, and that took a second or more.
// Its length is by the control plane's clock, and its place by the node's, so the two need not agree.
func (ph *Phase) Scheduling() *Step {
	p := ph.Pod
	if ph.Kind != Start || p.API == nil || !p.scheduled.After(p.API.CreationTimestamp.Time) {
		return nil
	}
	took, end := p.scheduled.Sub(p.API.CreationTimestamp.Time), ph.Start
	if ph.StartUnknown {
		end = earlier(end, p.scheduled)
	}
	return &Step{Pod: p, Phase: ph, Name: step.Scheduling, Start: end.Add(-took), End: end, Outcome: step.OK}
}

// scheduledAt is when a scheduler gave the pod its node. To one that was made with a node, the kubelet gives the same
// condition, with its first status. So it is zero unless the condition came before that.
func scheduledAt(pod *corev1.Pod) time.Time {
	if at := evidence.Condition(pod, corev1.PodScheduled).LastTransitionTime; pod.Status.StartTime == nil || at.Before(pod.Status.StartTime) {
		return at.Time
	}
	return time.Time{}
}

// Began is when the phase did, with the scheduling before a start.
func (ph *Phase) Began() time.Time {
	if s := ph.Scheduling(); s != nil {
		return s.Start
	}
	return ph.Start
}

// waitForReadiness is the last wait of a start whose containers all run. A pod that is meant to end is never Ready again
// once one of them has.
func (t *Timeline) waitForReadiness(p *Pod) wait {
	ended := slices.ContainsFunc(p.API.Spec.Containers, func(c corev1.Container) bool { return p.done(&c) })
	if p.phase == nil || p.phase.Kind != Start || !t.sources.API || evidence.Ready(p.API) || ended {
		return wait{}
	}
	return wait{name: step.Readiness}
}

// awaitsReadiness reports whether the pod runs. Whatever happens to it now ends its start, and does not interrupt that.
func (p *Pod) awaitsReadiness() bool { return p.wait != nil && p.wait.Name == step.Readiness }

// noteReady tells the listener of a start once it is through. That may be after a restart.
func (t *Timeline) noteReady(p *Pod, before *corev1.Pod, at time.Time) {
	through := func(pod *corev1.Pod) bool { return evidence.Ready(pod) || pod.Status.Phase == corev1.PodSucceeded }
	if through(p.API) && !p.started {
		p.started = true
		if before != nil && len(p.Phases) > 0 && p.Phases[0].Kind == Start && !p.deleting() {
			t.listener.PodStarted(p, at)
		}
	}
}

// A Part is a stretch of a step in which inspections saw one thing going on, such as one CNI plugin or a pull's unpacking.
type Part struct {
	Name       string
	Start, End time.Time
}

// maxParts is more than a chain of CNI plugins has. A pull may go back and forth between layers.
const maxParts = 16

// NotePart takes in what the step was seen at, and since when if that is known. A part lasts until another is seen.
func (s *Step) NotePart(name string, since, now time.Time) {
	last := len(s.parts) - 1
	if last >= 0 && s.parts[last].Name == name || last < 0 && name == "" || last == maxParts {
		return
	}
	if since.Before(s.Start) || last >= 0 && !since.After(s.parts[last].Start) {
		since = now
	}
	if last >= 0 {
		s.parts[last].End = since
	}
	s.parts = append(s.parts, Part{Name: name, Start: since})
}

// Parts splits the step, as far as that was seen. The last part runs to end.
func (s *Step) Parts(end time.Time) []Part {
	parts := slices.Clone(s.parts)
	if len(parts) > 0 {
		parts[len(parts)-1].End = end
	}
	return slices.DeleteFunc(parts, func(p Part) bool { return p.Name == "" || !p.End.After(p.Start) })
}

// Unaccounted reports whether the step is a time in which no call could be seen, and nothing else showed what went on.
// A wait for volumes that ended before any inspection was only assumed, and hides the calls that came after it.
func (s *Step) Unaccounted() bool {
	return s.callsHidden && (s.Name == step.KubeletWait || s.Name.Is(step.Assumed) && s.Clock != nil && !s.Clock.observed)
}

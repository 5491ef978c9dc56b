package timeline

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/traceid"
)

const (
	// hookDelay is how soon after a container's start the kubelet runs its postStart hook, at the latest.
	hookDelay = 5 * time.Second
	// queueDelay is how soon after one pull the kubelet starts the next in its queue.
	queueDelay = 100 * time.Millisecond
)

// Apply takes in the beginning or the end of a call.
func (t *Timeline) Apply(change step.Change) {
	t.replaying = change.Replayed
	defer func() { t.replaying = false }()
	if s := t.calls[change.Key]; change.Call.End == nil && s == nil {
		t.begin(&Step{Key: change.Key, Call: &change.Call, Start: change.At})
	} else if change.Call.End != nil && s != nil {
		t.end(s, change)
	}
}

func (t *Timeline) begin(s *Step) {
	t.calls[s.Key] = s
	attempt := t.classify(s)
	p := s.Pod
	if s.Call.Endless {
		return
	}
	if p == t.node || !s.Name.Is(step.Lifecycle) {
		t.beginAttempt(s, s.Start)
		return
	}

	at := later(s.Start, p.writtenUntil)
	if s.Name == step.RunPodSandbox && p.API == nil {
		p.Deleted, p.removed = time.Time{}, false // a static pod comes back under the same UID
	}
	if p.awaitsReadiness() && !s.Name.Is(step.Removes) {
		t.leavePhase(p, at)
	}
	if w := p.wait; w != nil {
		w.basis.unknown = false // it was waiting for this call
		if s.Name == step.PullImage && w.Name == step.KubeletWait && t.pullEnded.After(w.Start) && at.Sub(t.pullEnded) < queueDelay &&
			len(t.Pulls()) == int(t.PullLimit) {
			w.rename(step.PullQueue)
		}
	}
	t.enterPhaseFor(s, attempt, at)
	if p.wait != nil && p.wait.Name != step.PreStopHook {
		t.endWait(p, at)
	}
	if s.Name.Is(step.Starts) {
		t.stopIdleClocks(p, at, (*Clock).IsWait)
		p.lastStart = s
	}
	if c := p.containers[s.Container]; c != nil && s.Name == step.StopContainer && c.id == s.ContainerID {
		c.stopCalled, p.Stopped = true, append(p.Stopped[max(0, len(p.Stopped)-len(p.containers)):], c.id)
	}
	if phase := p.latest(); phase != nil {
		phase.add(s)
	}
	p.calls, p.writtenUntil = append(p.calls, s), at
	t.beginAttempt(s, s.Start)
	t.reconcile(p, at)
}

// classify works out which pod, container and step a call is, and returns the attempt of that container or sandbox.
func (t *Timeline) classify(s *Step) (attempt uint32) {
	s.Pod, s.Name = t.node, s.Call.Method
	target := s.Call.Target
	if target == nil {
		return 0
	}
	s.Container, s.ContainerID, s.SandboxID = target.Container, target.ContainerID, target.SandboxID
	s.Image, s.Granted, attempt = target.Image, target.Granted, target.Attempt
	if target.UID != "" {
		s.Pod = t.pod(evidence.PodRef{Namespace: target.Namespace, Name: target.Pod, UID: target.UID})
	} else if who, ok := t.ids[cmp.Or(s.ContainerID, s.SandboxID)]; ok {
		s.Pod, s.Container, s.SandboxID, attempt = who.pod, who.container, who.sandboxID, who.attempt
	}
	if s.Pod == t.node {
		return 0
	}
	switch {
	case s.Name == step.RunPodSandbox:
		s.Pod.setMatchFields(target.Handler, target.Labels)
	case s.Name == step.PullImage:
		s.Container = s.Pod.containerNeeding(s.Image)
	case s.Call.Hook():
		s.Name, s.Unsure = t.hookKind(s)
	}
	return attempt
}

// hookKind tells a postStart hook from a preStop hook, and both from a command that somebody runs by hand.
func (t *Timeline) hookKind(s *Step) (name step.Name, unsure bool) {
	p := s.Pod
	c := p.containers[s.Container]
	fresh := c != nil && c.id == s.ContainerID && !c.pastPostStart()
	spec := evidence.SpecOf(p.API, s.Container)
	switch {
	case spec.Name == "" && fresh && s.Start.Sub(c.started) < hookDelay:
		return step.PostStartHook, s.Call.Target.HasPreStop
	case spec.Name == "" && (s.Call.Target.HasPreStop || s.Call.Target.UID == ""):
		return step.PreStopHook, true
	case spec.Name == "":
		return step.ExecSync, true
	case fresh && isExec(evidence.HooksOf(spec).PostStart):
		return step.PostStartHook, c.startedIn != t.epoch && isExec(evidence.HooksOf(spec).PreStop) // its postStart hook may have run unseen
	case isExec(evidence.HooksOf(spec).PreStop):
		return step.PreStopHook, false
	}
	return step.ExecSync, false
}

// enterPhaseFor opens the phase that a lifecycle call belongs to. Removals are the kubelet's housekeeping and open none.
func (t *Timeline) enterPhaseFor(s *Step, attempt uint32, at time.Time) {
	p, uid := s.Pod, s.Pod.Ref.UID
	switch {
	case s.Name.Is(step.Removes), p.gone && !s.Name.Is(step.Starts):
	case p.deleting():
		t.terminate(p, at)
	case s.Name.Is(step.Starts) && p.ephemeral(s.Container) && (p.phase == nil || p.phase.Kind == Debug):
		t.enterPhase(p, Debug, traceid.Restart(uid, s.Container, 0), at)
	case s.Name.Is(step.Starts):
		if c := p.containers[s.Container]; c != nil && s.Name == step.PullImage {
			attempt = c.attempt + 1
		}
		if p.phase != nil && p.phase.Kind != Termination && p.phase.Kind != Debug && (p.API != nil || attempt == 0 || s.Name != step.CreateContainer) {
			break
		}
		if attempt > 0 {
			t.enterPhase(p, Restart, traceid.Restart(uid, s.Container, attempt), at)
		} else {
			t.enterPhase(p, Start, traceid.Start(uid), at)
		}
	case p.API == nil || p.static():
		// Only the calls tell of such a pod's end. Before any container has run, a stop clears up a failed sandbox.
		if p.phase == nil || p.everStarted() {
			t.terminate(p, at)
		}
	case p.phase != nil:
	case p.terminal(), s.Name == step.StopPodSandbox && p.API.Spec.RestartPolicy != corev1.RestartPolicyAlways:
		t.terminate(p, at)
	default:
		t.enterPhase(p, Restart, traceid.Restart(uid, s.Container, attempt+1), at)
	}
}

func (t *Timeline) end(s *Step, change step.Change) {
	delete(t.calls, s.Key)
	end := change.Call.End
	s.Call.End = end
	s.End, s.Outcome, s.Error = later(change.At, s.Start), end.Outcome, end.Error
	s.Replayed, s.Lost = change.Replayed, change.Lost
	if end.ExitCode != 0 {
		s.Outcome, s.Error = step.Error, fmt.Sprintf("the command exited with %d", end.ExitCode)
	}
	if s.Name == step.PullImage {
		t.pullEnded = s.End
	}
	p := s.Pod
	i := slices.Index(p.calls, s)
	if i >= 0 {
		p.calls = slices.Delete(p.calls, i, i+1)
		p.last, p.writtenUntil = s, later(s.End, p.writtenUntil)
		t.applyResult(s, end.Made)
		if s.Name.Is(step.Starts) {
			p.startEnded = s.End
			if p.wait != nil && p.wait.Clock != nil {
				p.wait.Clock.budgetStartsAt = s.End // a termination has been waiting for this call
			}
		}
		if s.Phase != nil && !s.Replayed {
			s.Phase.hasNewSteps = true
		}
	}
	t.listener.StepEnded(s)
	if s.Clock != nil {
		t.endAttempt(s)
	}
	if i >= 0 {
		t.reconcile(p, p.writtenUntil)
	}
}

// applyResult notes what a lifecycle call has done to the pod.
func (t *Timeline) applyResult(s *Step, made string) {
	p := s.Pod
	c := p.containers[s.Container]
	if c == nil || c.id != s.ContainerID {
		c = &container{} // an earlier attempt, which no longer matters
	}
	c.hookEnded = c.hookEnded || s.Name == step.PostStartHook
	if s.Outcome != step.OK && !s.notFound() {
		if s.Name == step.StartContainer && s.Outcome == step.Error && !s.Lost {
			c.saw(evidence.Exited)
		}
		if s.Name.Is(step.Starts) && !s.Lost {
			p.sandbox.failure, c.failedCall = s.Error, s
		}
		return
	}
	attempt := s.Call.Target.Attempt
	switch s.Name {
	case step.RunPodSandbox:
		if made != "" {
			s.SandboxID, p.sandbox = made, sandbox{id: made, ready: true}
			t.addID(made, identity{pod: p, sandboxID: made, attempt: attempt})
		}
	case step.CreateContainer:
		if made != "" {
			s.ContainerID, p.sandbox.id, p.sandbox.ready = made, s.SandboxID, true
			c = &container{pod: p, name: s.Container, id: made, sandboxID: s.SandboxID, attempt: attempt, created: s.End, existedIn: t.epoch}
			c.saw(evidence.Created)
			p.containers[s.Container] = c
			p.vanished = slices.DeleteFunc(p.vanished, func(name string) bool { return name == s.Container })
			t.addID(made, identity{pod: p, container: s.Container, sandboxID: s.SandboxID, attempt: attempt})
		}
	case step.StartContainer:
		if s.Outcome == step.OK {
			c.started, c.startedIn = s.End, t.epoch
			c.saw(evidence.Running)
		}
	case step.StopContainer:
		c.saw(evidence.Exited)
	case step.RemoveContainer:
		if c.id != "" {
			delete(p.containers, s.Container)
		}
		t.removeIDs(p, func(id string) bool { return id == s.ContainerID })
	case step.StopPodSandbox, step.RemovePodSandbox:
		if s.SandboxID == p.sandbox.id || p.sandbox.id == "" {
			p.sandbox.ready = false
			for _, c := range p.containers {
				c.saw(evidence.Exited)
			}
		}
		if s.Name == step.RemovePodSandbox {
			t.removeIDs(p, func(id string) bool { return t.ids[id].sandboxID == s.SandboxID })
		}
	}
}

// ErrorClass is the class of the error with which the step's call ended, or empty if there was none.
func (s *Step) ErrorClass() step.ErrorClass {
	if s.Call == nil || s.Call.End == nil {
		return ""
	}
	return s.Call.End.Class
}

// notFound is the runtime's way of saying that what was to be stopped or removed is gone already.
func (s *Step) notFound() bool {
	return !s.Name.Is(step.Starts) && s.Call.End != nil && codes.Code(s.Call.End.Code) == codes.NotFound
}

// reclassify begins a call in flight again, now that its pod or spec is known. Nothing has ended, so nothing is reported.
func (t *Timeline) reclassify(s *Step) {
	p, c := s.Pod, s.Clock
	p.calls = slices.DeleteFunc(p.calls, func(other *Step) bool { return other == s })
	if s.Phase != nil {
		s.Phase.remove(s)
	}
	if c.Open = slices.DeleteFunc(c.Open, func(open *Step) bool { return open == s }); len(c.Open) == 0 {
		t.continued[s.Key] = c.ID
		t.stopClock(c, time.Time{})
	} else {
		c.Last, c.Since = c.Open[len(c.Open)-1], c.Open[0].Start
	}
	t.begin(&Step{Key: s.Key, Call: s.Call, Start: s.Start})
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

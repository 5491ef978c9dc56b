package timeline

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// wait is what a pod with no call in flight is waiting for. The zero value is a pod at rest. While it stays equal, it
// is the same wait.
type wait struct {
	name             step.Name
	container, image string
	granted          time.Duration
	// stage tells apart waits of a termination that look alike.
	stage int

	// unknown marks a gap after which, with no spec to go by, there may be nothing more to come.
	unknown bool
	// status marks the wait for the API server to show what has already happened.
	status bool
	// restart marks the wait for a container that has exited to be made anew, as attempt.
	restart bool
	attempt uint32
}

// bootTime is how long after a boot the kubelet may need to come round to the pods that were there before.
const bootTime = 5 * time.Minute

// waitOf names what the pod would be waiting for if no call were in flight.
func (t *Timeline) waitOf(p *Pod, now time.Time) wait {
	w := t.waitByState(p, now)
	if w.name == step.KubeletWait && now.Sub(t.Booted) < bootTime && p.API != nil && p.API.CreationTimestamp.Time.Before(t.Booted) {
		w.granted = max(w.granted, bootTime)
	}
	return w
}

func (t *Timeline) waitByState(p *Pod, now time.Time) wait {
	if !p.deleting() {
		return t.waitToRun(p, now)
	}
	// A deletion does not end a call of the start that was inferred, any more than one that was seen.
	starting := t.waitToRun(p, now)
	shown := starting.name
	if s := p.wait; s != nil && s.basis == starting {
		shown = s.Name
	} else if saved, ok := t.inheritedWait(p, starting); ok {
		shown = saved.Name
	}
	if shown.Is(step.HoldsDeletion) && shown != starting.name {
		return starting
	}
	w := t.waitToStop(p, now)
	if w.name == step.KubeletWait && p.sandbox.ready && (p.last == nil || p.last.Name.Is(step.Starts)) {
		// A pull that is queued, or unseen, may be what keeps the kubelet from stopping the pod.
		w.container, w.image = p.nextImage()
	}
	return w
}

func (t *Timeline) waitToRun(p *Pod, now time.Time) wait {
	switch {
	case p.API == nil, p.static() && p.phase != nil && p.phase.Kind == Termination:
		return p.waitWithoutSpec(now)
	case p.terminal():
		return wait{}
	case !p.sandbox.ready && p.sandbox.id == "" && len(p.API.Spec.Volumes) > 0 && p.last == nil:
		return wait{name: step.VolumeSetup}
	case !p.sandbox.ready:
		return wait{name: step.KubeletWait}
	}
	return t.waitInSandbox(p)
}

// restAfter is how long a pod with no spec may go without a call before it counts as started or stopped.
const restAfter = 10 * time.Second

func (p *Pod) waitWithoutSpec(now time.Time) wait {
	switch {
	case p.phase == nil || p.last == nil:
		return wait{}
	case p.last.Outcome == step.OK && p.sandbox.ready && !p.everStarted():
		return wait{name: step.KubeletWait} // a pod has at least one container
	case p.last.Name == step.StopPodSandbox && p.phase.Kind == Termination && !p.onNode():
		return wait{}
	case now.Sub(p.writtenUntil) < restAfter, slices.ContainsFunc(p.clocks, func(c *Clock) bool { return c.Failed != nil }):
		return wait{name: step.KubeletWait, unknown: true}
	}
	return wait{}
}

func (t *Timeline) waitInSandbox(p *Pod) wait {
	spec := &p.API.Spec
	all := slices.Concat(spec.InitContainers, spec.Containers)
	// reached is the last container that the kubelet has come to. All init containers before it are through.
	reached := -1
	for i := range all {
		if p.current(all[i].Name) != nil {
			reached = i
		}
	}
	lag := wait{name: step.KubeletWait, granted: evidence.StatusLag, status: true}
	if p.last != nil && p.last.Name == step.StopContainer {
		// The kubelet may be stopping the whole pod, as in an eviction, and writes no status until every hook is over.
		lag.granted += p.grace()
	}
	if t.sources.API && reached >= len(spec.InitContainers) && evidence.Initializing(p.API) {
		return lag
	}

	if w := t.waitForPostStart(p); w != (wait{}) {
		return w
	}
	for i := max(reached, 0); i < len(spec.InitContainers); i++ {
		if w := p.waitForInit(&all[i]); w != (wait{}) {
			return w
		}
	}

	var restart wait
	behind := false
	for i := range all {
		if i < len(spec.InitContainers) && !evidence.Sidecar(&all[i]) {
			continue
		}
		name := all[i].Name
		c, status := p.current(name), evidence.StatusOf(p.API, name)
		_, shown := c.status()
		switch {
		case p.done(&all[i]):
			behind = behind || c.runs()
		case c == nil && status.State.Running != nil:
			behind = true
		case c == nil:
			return wait{name: step.KubeletWait, container: name, image: all[i].Image}
		case c.state() == evidence.Created:
			return wait{name: step.KubeletWait, container: name}
		case !shown || c.runs() != (status.State.Running != nil):
			behind = true
		case !c.runs() && !restart.restart:
			restart = wait{name: step.KubeletWait, container: name, granted: evidence.BackOff, restart: true, attempt: c.attempt + 1}
		}
	}
	if behind && t.sources.API {
		return lag
	}
	return cmp.Or(restart, t.waitForReadiness(p))
}

// waitForInit is the wait for one init container; zero once the kubelet may go on to the next.
func (p *Pod) waitForInit(spec *corev1.Container) wait {
	c := p.current(spec.Name)
	status, shown := c.status()
	switch {
	case c.runs():
		if evidence.Sidecar(spec) && (spec.StartupProbe == nil || shown && ptr.Deref(status.Started, false)) {
			return wait{}
		}
		return wait{name: step.InitContainer, container: spec.Name}
	case p.done(spec) && (c == nil || shown):
		return wait{}
	case c == nil:
		return wait{name: step.KubeletWait, container: spec.Name, image: spec.Image}
	case c.state() == evidence.Exited && shown && status.State.Running == nil:
		return wait{name: step.KubeletWait, container: spec.Name, granted: evidence.BackOff}
	}
	return wait{name: step.KubeletWait, container: spec.Name}
}

// done reports whether, by the API, the container has exited and will not run again.
func (p *Pod) done(spec *corev1.Container) bool {
	exit := evidence.StatusOf(p.API, spec.Name).State.Terminated
	return exit != nil && !evidence.Restarts(p.API, spec.Name, exit.ExitCode) && (exit.ExitCode == 0 || !evidence.IsInit(p.API, spec.Name))
}

// waitForPostStart finds a hook that the kubelet runs without a call that can be seen. Only the API shows its end.
func (t *Timeline) waitForPostStart(p *Pod) wait {
	if p.API == nil || !t.sources.API || len(p.calls) > 0 {
		return wait{}
	}
	for _, spec := range evidence.Containers(p.API) {
		c, hook := p.containers[spec.Name], evidence.HooksOf(spec).PostStart
		if c.runs() && !c.pastPostStart() && !c.stopCalled && hook != nil && (!isExec(hook) || t.hides(step.PostStartHook)) {
			return wait{name: step.PostStartHook, container: spec.Name, granted: declaredSleep(hook)}
		}
	}
	return wait{}
}

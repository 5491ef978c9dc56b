package timeline

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// stopLag is how long after a pod's deletion the kubelet may begin its preStop hooks.
const stopLag = 2 * time.Second

// The stages of a termination after its containers have stopped. Before that, the stage is how many still run.
const (
	sandboxLeft = -1 - iota
	volumesLeft
	objectLeft
)

func (t *Timeline) waitToStop(p *Pod, now time.Time) wait {
	if running := p.running(); running > 0 {
		// The kubelet does not begin to stop a pod until its postStart hook has returned.
		if w := cmp.Or(t.waitForPostStart(p), t.waitForPreStop(p, now)); w != (wait{}) {
			return w
		}
		w := wait{name: step.KubeletWait, stage: running}
		if t.hides(step.StopContainer) {
			w.granted = p.grace() // the stop may be under way
		}
		return w
	}
	switch {
	case p.sandbox.ready:
		return wait{name: step.KubeletWait, stage: sandboxLeft}
	case p.API == nil, p.removed && !p.forceDeleted:
		return wait{}
	case !p.removed && evidence.HeldByFinalizer(p.API), len(p.API.Spec.Volumes) == 0:
		return wait{name: step.KubeletWait, stage: objectLeft}
	}
	return wait{name: step.VolumeTeardown, stage: volumesLeft}
}

// waitForPreStop finds a hook that the kubelet runs without a call that can be seen.
func (t *Timeline) waitForPreStop(p *Pod, now time.Time) wait {
	// A call of the pod's start keeps the kubelet from even beginning to stop it.
	elapsed := now.Sub(p.stopBegan())
	if p.API == nil || elapsed > p.grace()+stopLag || slices.ContainsFunc(p.calls, func(s *Step) bool { return s.Name.Is(step.Starts) }) {
		return wait{}
	}
	// All hooks begin at once. But a sidecar is stopped only in its turn, the last one first, so until then the lack of
	// that call says nothing of its hook.
	order := evidence.Containers(p.API)
	othersRun := false
	for i, spec := range slices.Backward(order) {
		c, hook := p.containers[spec.Name], evidence.HooksOf(spec).PreStop
		if !c.runs() {
			continue
		}
		inTurn := i >= len(p.API.Spec.InitContainers) || !othersRun
		othersRun = true
		switch {
		case hook == nil, c.stopCalled, isExec(hook) && !t.hides(step.PreStopHook):
		case c.stage == evidence.StopNotBegun, c.stage > evidence.InPreStop, !inTurn && c.stage != evidence.InPreStop:
		case hook.Sleep == nil || elapsed <= declaredSleep(hook)+stopLag:
			return wait{name: step.PreStopHook, container: spec.Name, granted: declaredSleep(hook)}
		}
	}
	return wait{}
}

// stopBegan is when the kubelet began to stop a deleted pod, which it does only when a start under way has ended.
func (p *Pod) stopBegan() time.Time { return later(p.Deleted, p.startEnded) }

// nextImage names the first container that has never been made, and its image.
func (p *Pod) nextImage() (container, image string) {
	if p.API == nil || p.terminal() {
		return "", ""
	}
	for _, spec := range evidence.Containers(p.API) {
		if p.containers[spec.Name] == nil && evidence.StatusOf(p.API, spec.Name).ContainerID == "" {
			return spec.Name, spec.Image
		}
	}
	return "", ""
}

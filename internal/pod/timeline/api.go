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

func isMirror(pod *corev1.Pod) bool { return pod.Annotations[corev1.MirrorPodAnnotationKey] != "" }

// refOf names a pod as the runtime does, where a static pod goes by the hash of its manifest.
func refOf(pod *corev1.Pod) evidence.PodRef {
	ref := evidence.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
	if isMirror(pod) {
		ref.UID = pod.Annotations[corev1.MirrorPodAnnotationKey]
	}
	return ref
}

// SetPod takes in the API server's latest copy of a pod, which must not change afterwards.
func (t *Timeline) SetPod(pod *corev1.Pod, at time.Time) {
	ref := refOf(pod)
	p := t.pod(ref)
	// Anyone may write the annotation of a mirror pod, and with it another pod's UID.
	if p == t.node || isMirror(pod) && p.Ref != ref {
		return
	}
	before := p.API
	if before == nil && !isMirror(pod) {
		p.scheduled = scheduledAt(pod)
	}
	p.API, p.labels, p.policy, p.removed, p.forceDeleted = pod, pod.Labels, nil, false, false
	// Deleting a mirror pod does nothing to the static pod.
	if pod.DeletionTimestamp == nil || isMirror(pod) {
		p.Deleted = time.Time{}
	} else if !p.deleting() {
		p.Deleted = at
		if before == nil {
			p.Deleted = earlier(at, pod.DeletionTimestamp.Add(-wholeSeconds(ptr.Deref(pod.DeletionGracePeriodSeconds, 0))))
		}
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		p.applyStatus(status, before, t.listed, at)
	}
	// The spec tells what kind of hook each command is, and that an image is for a debug container.
	var unplaced []*Step
	for _, c := range p.clocks {
		if c.Step == step.PullImage && !c.IsWait() && c.Container == "" {
			c.nameContainer(p.containerNeeding(c.Last.Image))
		}
		for _, s := range c.InFlight() {
			if before == nil && s.Call.Hook() || s.Name == step.PullImage && s.Container == "" && p.ephemeral(p.containerNeeding(s.Image)) {
				unplaced = append(unplaced, s)
			}
		}
	}
	for _, s := range unplaced {
		if s.Name == step.PullImage && len(p.calls) == 1 && p.wait == nil {
			t.leavePhase(p, s.Start) // it was taken for a start of the pod
		}
		t.reclassify(s)
	}
	t.reconcile(p, at)
	t.noteReady(p, before, at)
}

// nameContainer says whose image a pull is for, which a call does not. A debug container's pull has a phase of its own.
func (c *Clock) nameContainer(name string) {
	if c.Pod.ephemeral(name) {
		return
	}
	c.Container = name
	for _, s := range c.Pod.Steps() {
		if s.Clock == c {
			s.Container = name
		}
	}
}

// Unready lists the API server's copies of the pods that run and are not Ready, or have been restarted.
func (t *Timeline) Unready() (pods []*corev1.Pod) {
	for _, p := range t.pods {
		if p.API != nil && p.State() == evidence.PodRunning && (!evidence.Ready(p.API) || evidence.Restarted(p.API)) {
			pods = append(pods, p.API)
		}
	}
	return pods
}

// PodsComplete notes that SetPod has been called for all of the node's pods, so that a pod's absence means something.
func (t *Timeline) PodsComplete(at time.Time) { t.complete = at }

// RemovePod notes that the API server no longer has the pod.
func (t *Timeline) RemovePod(pod *corev1.Pod, at time.Time) {
	p := t.pods[refOf(pod).UID]
	switch {
	case p == nil, p.API != nil && p.API.UID != pod.UID:
		return
	case isMirror(pod):
		p.API = nil
	default:
		// After a normal deletion the kubelet removes the pod only once it is terminal and its volumes are gone.
		p.API, p.removed = pod, true
		p.forceDeleted = !p.terminal() && len(pod.Spec.Volumes) > 0 && p.sandbox.id != ""
		if !p.deleting() {
			p.Deleted = at
		}
	}
	t.reconcile(p, at)
}

// applyStatus records what a container's status tells and no call shows: the end of a hook that makes no call and, where
// calls are not seen, a new container that the runtime has not been listed with yet.
func (p *Pod) applyStatus(status corev1.ContainerStatus, before *corev1.Pod, listed bool, at time.Time) {
	id, attempt, c := runtimeID(status.ContainerID), uint32(status.RestartCount), p.containers[status.Name] //nolint:gosec // a count
	news := !listed || before != nil && evidence.StatusOf(before, status.Name).ContainerID != status.ContainerID
	if id != "" && news && (c == nil || c.id != id && attempt > c.attempt) {
		c = &container{pod: p, name: status.Name, id: id, attempt: attempt}
		p.containers[status.Name], p.sandbox.ready = c, p.sandbox.ready || c.runs()
	}
	if waiting := status.State.Waiting; waiting != nil && waiting.Reason == "PostStartHookError" && c != nil && c.id == id {
		c.failedHook = cmp.Or(c.failedHook, at)
	}
	if w := p.wait; w != nil && w.Name == step.PostStartHook && w.Container == status.Name && c != nil && c.pastPostStart() {
		p.startEnded = at
	}
}

// containerNeeding names the container that an image is being pulled for; none if the spec does not settle it.
func (p *Pod) containerNeeding(image string) string {
	if p.API == nil {
		return ""
	}
	names := func(ref string) bool { return ref == image || ref+":latest" == image }
	for _, spec := range evidence.Containers(p.API) {
		if names(spec.Image) && !p.current(spec.Name).runs() && !p.done(&spec) {
			return spec.Name
		}
	}
	for _, debug := range p.API.Spec.EphemeralContainers {
		if names(debug.Image) && p.containers[debug.Name] == nil {
			return debug.Name
		}
	}
	return ""
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

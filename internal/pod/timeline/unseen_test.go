package timeline

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// A new observer may find the failed call of a pod that was deleted before it listed the API's pods.
func TestPodThatOnlyAFailedCallTellsOfIsGone(t *testing.T) {
	const staticUID = "0a1b2c3d000040008000000000000001"
	r := newRig(t, "", everything)
	for id, uid := range []string{uid, staticUID} {
		key, call := step.CallKey{ID: uint64(id)}, step.Call{Method: step.RunPodSandbox, Target: &step.Target{UID: uid}}
		r.Apply(step.Change{Key: key, Call: call, At: r.now})
		call.End = &step.End{Outcome: step.Canceled}
		r.Apply(step.Change{Key: key, Call: call, At: r.now})
	}
	r.pass(time.Second)
	r.PodsComplete(r.now)
	r.SetLists(nil, r.now, r.now)
	r.requireCurrent(step.RunPodSandbox, false) // the watch may be late

	r.pass(orphanAge)
	for _, pod := range r.SetLists(nil, r.now, r.now) {
		r.ConfirmRemoved(pod.UID, r.now)
	}
	r.pass(time.Second)
	if r.requireRest(); r.pod().State() != evidence.PodGone {
		t.Errorf("the pod is %s", r.pod().State())
	}
	if static := r.pods[staticUID]; static.State() != evidence.PodStarting {
		t.Errorf("a static pod, which need not be in the API, is %s", static.State())
	}
}

// The pod's last status was written while the API server could not be watched, so its removal looks forced.
func TestRemovedPodWhoseVolumesWereSeenToBeGoneIsGone(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(func(pod *corev1.Pod) { pod.Spec.Volumes = []corev1.Volume{{Name: "scratch"}} })
	r.startApp()
	r.publish(running)
	r.publish(r.deleted)
	r.do(step.StopContainer, app, "")
	r.do(step.StopPodSandbox, inSandbox, "")
	findNoVolume := func() {
		r.pass(time.Second)
		r.Observe(r.pod().Current(r.now), evidence.Activity{}, r.now)
	}
	r.requireCurrent(step.VolumeTeardown, false)
	findNoVolume()
	r.requireCurrent(step.KubeletWait, false)

	r.RemovePod(r.api, r.now)
	findNoVolume()
	if r.requireRest(); r.pod().State() != evidence.PodGone {
		t.Errorf("the pod is %s", r.pod().State())
	}
}

func TestInferredCallOutlastsTheDeletion(t *testing.T) {
	r := newRig(t, "", Sources{API: true})
	r.publish(nil)
	find := func(name step.Name) {
		r.pass(20 * time.Second)
		r.Observe(r.pod().Current(r.now), evidence.Activity{Step: name}, r.now)
	}
	find(step.RunPodSandbox)
	find(step.RunPodSandbox)
	hung := r.requireCurrent(step.RunPodSandbox, true)

	r.publish(r.deleted)
	find(step.RunPodSandbox)
	if now := r.requireCurrent(step.RunPodSandbox, true); now != hung || len(r.stopped) > 0 || r.pod().State() != evidence.PodStopping {
		t.Errorf("the pod is %s, and these clocks have stopped: %+v", r.pod().State(), r.stopped)
	}

	find("")
	find("")
	r.pass(time.Second)
	if r.requireCurrent(step.KubeletWait, false).Last.basis.stage != objectLeft || r.stopped[0] != hung {
		t.Errorf("the call has ended, yet the pod is at %+v", r.pod().wait)
	}
}

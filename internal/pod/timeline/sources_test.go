package timeline

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// These tests are of what must not be concluded when a source is late, away or wrong.

// list has the runtime show the pod, with a sandbox made at that time and its container running.
func (r *rig) list(made time.Time) (unlisted []evidence.PodRef) {
	return r.SetLists(map[string]*evidence.RuntimePod{uid: {
		Pod: evidence.PodRef{Namespace: "shop", Name: "web", UID: uid}, FromAPI: true,
		Sandboxes:  []evidence.Sandbox{{ID: "sandbox", Ready: true, Created: made}},
		Containers: []evidence.Container{{ID: "app-0", SandboxID: "sandbox", Name: "app", State: evidence.Running, Created: made}},
	}}, r.now, r.now)
}

func TestPodIsAnOrphanOnlyByALiveRead(t *testing.T) {
	r := newRig(t, "", everything)
	made := r.now.Add(time.Second)
	r.pass(time.Hour)
	if unlisted := r.list(made); len(unlisted) > 0 {
		t.Fatal("a pod of which the watch is yet to tell counts as missing")
	}
	r.PodsComplete(r.now)
	if unlisted := r.list(made); len(unlisted) != 1 || r.pod().deleting() {
		t.Fatalf("by a list that may be stale, %v are missing, and the pod is %s", unlisted, r.pod().State())
	}
	r.ConfirmRemoved(uid, r.now)
	if state := r.pod().State(); state != evidence.PodOrphaned {
		t.Errorf("a pod that a live read lacks is %s", state)
	}
}

func TestAnotherNodesPodsMakeNoOrphans(t *testing.T) {
	r := newRig(t, "", everything)
	r.api.Name, r.api.UID = "elsewhere", "another"
	r.publish(running)
	if unlisted := r.list(r.now.Add(-time.Hour)); len(unlisted) > 0 {
		t.Error("it counts as missing")
	}
}

func TestHookOfAContainerFoundRunningIsUnsure(t *testing.T) {
	r := newRig(t, "", everything)
	hook := &corev1.LifecycleHandler{Exec: &corev1.ExecAction{}}
	r.api.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: hook, PreStop: hook}
	r.list(r.now)
	r.publish(r.deleted)
	r.do(step.ExecSync, app, "")
	if !r.ended[len(r.ended)-1].Unsure {
		t.Error("it may be the preStop hook, which must never be cut")
	}
}

func TestWaitCountsAnewWhenTheAPIServerReturns(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	r.startApp()
	r.publish(running)
	r.SetSources(Sources{Calls: true})
	r.do(step.StopPodSandbox, inSandbox, "") // a Job has finished
	r.pass(time.Hour)
	inspect := func() { r.Observe(r.pod().Current(r.now), evidence.Activity{}, r.now) }
	inspect()
	r.requireCurrent(step.KubeletWait, false)
	r.SetSources(everything)
	r.pass(59 * time.Second)
	inspect()
	r.requireCurrent(step.KubeletWait, false)
	r.pass(time.Second)
	r.requireCurrent(step.KubeletWait, true)
}

func TestMirrorPodCannotStandForAnotherPod(t *testing.T) {
	r := newRig(t, "", everything)
	r.publish(nil)
	impostor := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "other", Name: "web", UID: "its-own", Annotations: map[string]string{corev1.MirrorPodAnnotationKey: uid},
	}}
	r.SetPod(impostor, r.now)
	r.RemovePod(impostor, r.now)
	if api := r.pod().API; api == nil || api.UID != uid {
		t.Errorf("the pod's spec is now %v", api)
	}
}

func TestMissedCallsEndARetry(t *testing.T) {
	r := newRig(t, "", Sources{Calls: true})
	r.call(step.RunPodSandbox, step.Target{})(step.End{Outcome: step.Timeout})
	r.requireCurrent(step.RunPodSandbox, false)
	r.Missed()
	r.requireRest()
}

func TestPodFromBeforeTheBootGetsTime(t *testing.T) {
	r := newRig(t, "", everything)
	r.Booted, r.api.CreationTimestamp = r.now, metav1.NewTime(r.now.Add(-time.Hour))
	r.publish(func(pod *corev1.Pod) { pod.Status.StartTime = &pod.CreationTimestamp })
	r.pass(bootTime - time.Second)
	r.requireCurrent(step.KubeletWait, false)
	r.pass(time.Second)
	r.pass(time.Minute)
	r.requireCurrent(step.KubeletWait, true)
}

func TestASnapshotCountsFromWhenAPodWasScheduled(t *testing.T) {
	r := newRig(t, "", Sources{API: true})
	scheduled := r.now.Add(-10 * time.Minute)
	r.api.CreationTimestamp = metav1.NewTime(r.now.Add(-time.Hour))
	r.pass(time.Second)
	r.publish(func(pod *corev1.Pod) {
		pod.Status.StartTime = nil
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, LastTransitionTime: metav1.NewTime(scheduled)}}
	})
	if c := r.requireCurrent(step.KubeletWait, true); !c.Since.Equal(scheduled) {
		t.Errorf("it waits since %s", c.Since)
	}
}

package timeline

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestStartRunsFromCreationToReady(t *testing.T) {
	r := newRig(t, "", everything)
	// The control plane's clock is an hour ahead of the node's.
	r.api.CreationTimestamp = metav1.NewTime(r.now.Add(time.Hour))
	r.api.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(r.now.Add(time.Hour + 9*time.Second))}}
	began := r.now.Add(-9 * time.Second)
	r.publish(nil)
	r.startApp()
	r.publish(running)
	r.pass(31 * time.Second)
	if r.requireRest(); r.pod().State() != evidence.PodRunning || len(r.phases)+len(r.started) > 0 {
		t.Errorf("before it is Ready, the pod is %s, and %d phases and %d starts have ended", r.pod().State(), len(r.phases), len(r.started))
	}
	r.publish(ready)
	r.publish(nil)
	r.requireSteps("Scheduling 9s", "RunPodSandbox 1s", "CreateContainer 1s", "StartContainer 1s", "Readiness 31s")
	if len(r.phases) != 1 || !r.phases[0].Began().Equal(began) || !slices.Equal(r.started, []time.Time{r.now}) {
		t.Errorf("the phases are %+v, and the starts ended at %v", r.phases, r.started)
	}
}

func TestReadinessIsTimedOnlyWithABudget(t *testing.T) {
	r := newRig(t, "budgets: {Readiness: 20s}", everything)
	r.publish(nil)
	r.startApp()
	r.publish(running)
	r.pass(20 * time.Second)
	r.requireCurrent(step.Readiness, true)
	r.publish(ready)
	r.requireRest()
}

func TestPodThatWasReadyAtFirstSightHasNoStart(t *testing.T) {
	r := newRig(t, "", everything)
	running(r.api)
	if r.publish(ready); len(r.started) > 0 {
		t.Error("it has one")
	}
}

func TestPartsFollowEachOther(t *testing.T) {
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0) }
	s := &Step{Start: at(0)}
	s.NotePart("", time.Time{}, at(3))
	s.NotePart("bridge", at(1), at(5))
	s.NotePart("bridge", at(1), at(7))
	s.NotePart("portmap", at(8), at(10))
	s.NotePart("", time.Time{}, at(12))
	if got, want := s.Parts(at(20)), []Part{{"bridge", at(1), at(8)}, {"portmap", at(8), at(12)}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestPodThatWasMadeWithItsNodeIsNotScheduled(t *testing.T) {
	r := newRig(t, "", everything)
	r.api.CreationTimestamp = metav1.NewTime(r.now)
	r.publish(nil)
	r.pass(8 * time.Second)
	r.publish(func(pod *corev1.Pod) {
		pod.Status.StartTime = new(metav1.NewTime(r.now))
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionTrue, LastTransitionTime: *pod.Status.StartTime}}
	})
	r.requireSteps("KubeletWait 8s")
}

func TestAssumedWaitCountsOnlyIfCallsAreSeenOrAnInspectionSawIt(t *testing.T) {
	for _, tt := range []struct{ calls, inspected, unaccounted bool }{{false, false, true}, {false, true, false}, {true, false, false}} {
		r := newRig(t, "", Sources{Calls: tt.calls, API: true})
		r.publish(func(pod *corev1.Pod) {
			pod.CreationTimestamp, pod.Spec.Volumes = metav1.NewTime(r.now), []corev1.Volume{{Name: "token"}}
		})
		r.pass(time.Second)
		c := r.requireCurrent(step.VolumeSetup, false)
		if tt.inspected {
			r.Observe(c, evidence.Activity{Step: step.VolumeSetup}, r.now)
		}
		if got := c.Last.Unaccounted(); got != tt.unaccounted {
			t.Errorf("%+v: got %t", tt, got)
		}
	}
}

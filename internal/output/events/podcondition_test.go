package events

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
)

func TestPodConditionIsWrittenOnlyWhenItChanges(t *testing.T) {
	pod, first := &corev1.Pod{}, time.Now()
	warning := &decide.Notification{Cause: "cni-hung", ForPod: "RunPodSandbox has run 5s\x1b[2J", ForNode: "process 12"}
	if _, needed := PodChangeFor(pod, nil, first); needed {
		t.Error("a pod that is not stuck is written to")
	}
	change, needed := PodChangeFor(pod, warning, first)
	if c := change.Condition; !needed || c.Status != corev1.ConditionTrue || c.Reason != "CNIHung" || c.Message == warning.ForPod || c.Message[:24] != warning.ForPod[:24] {
		t.Fatalf("a stuck pod gets %+v", c)
	}
	pod.Status.Conditions = []corev1.PodCondition{change.Condition}
	if _, needed := PodChangeFor(pod, warning, first.Add(time.Hour)); needed {
		t.Error("the same warning is written again")
	}
	warning.Cause = "mount-blocked"
	if change, needed = PodChangeFor(pod, warning, first.Add(time.Hour)); !needed || !change.Condition.LastTransitionTime.Time.Equal(first) {
		t.Errorf("a deeper cause gives %+v, %t; the pod has been stuck since %s", change.Condition, needed, first)
	}
	if change, needed = PodChangeFor(pod, nil, first); !needed || change.Condition.Type != "" {
		t.Errorf("a pod that has moved on gets %+v, %t", change.Condition, needed)
	}
	gated := &corev1.Pod{Spec: corev1.PodSpec{ReadinessGates: []corev1.PodReadinessGate{{ConditionType: kube.PodStuck}}}}
	if _, needed := PodChangeFor(gated, warning, first); needed {
		t.Error("the condition would open a readiness gate")
	}
}

func TestPodChangeThatDoesNotShowIsRepeatedSlowly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, writes := NewPodConditions(), 0
		go p.Run(t.Context(), func(context.Context, PodChange) { writes++ })
		change := PodChange{&corev1.Pod{}, corev1.PodCondition{Status: corev1.ConditionTrue}}
		for range 25 {
			p.Set([]PodChange{change})
			time.Sleep(time.Second)
		}
		if synctest.Wait(); writes != 3 {
			t.Errorf("%d writes in 25s, want 3", writes)
		}
		p.Set([]PodChange{{Pod: change.Pod}})
		if synctest.Wait(); writes != 4 {
			t.Error("another change to the pod had to wait")
		}
	})
}

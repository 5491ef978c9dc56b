package assess

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestSlowStepsEndAsTheirEventsSay(t *testing.T) {
	source := corev1.EventSource{Component: kube.Component}
	warning := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Annotations: kube.Warning{Step: "RunPodSandbox", Code: "cni-hung"}.Annotations(corev1.EventTypeWarning)},
		Type:       corev1.EventTypeWarning, Reason: "StepOverBudget", Source: source, LastTimestamp: metav1.Now(),
	}
	for message, want := range map[string]step.Outcome{
		"RunPodSandbox finished after 41s":                           step.OK,
		`RunPodSandbox ended after 41s, with the outcome "canceled"`: step.Canceled,
	} {
		end := &corev1.Event{Type: corev1.EventTypeNormal, Reason: "StepFinished", Source: source, Message: message, LastTimestamp: metav1.Now()}
		if got := SlowSteps([]*corev1.Event{warning, end, warning}); len(got) != 2 || got[0].Outcome != want || got[1].Outcome != "" {
			t.Errorf("after %q the steps are %+v", message, got)
		}
	}
}

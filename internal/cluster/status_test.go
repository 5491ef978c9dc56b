package cluster

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/kube"
)

func TestReadyPodWithALeftOverConditionShowsThatItsNodeStartsPods(t *testing.T) {
	started, pods := time.Now(), serve(t, nil).newSurvey(t.Context(), Scope{})
	pods.note(&corev1.Pod{Spec: corev1.PodSpec{NodeName: "node-1"}, Status: corev1.PodStatus{Conditions: []corev1.PodCondition{
		{Type: corev1.PodReady, Status: corev1.ConditionTrue},
		{Type: corev1.PodReadyToStartContainers, Status: corev1.ConditionTrue, LastTransitionTime: metav1.NewTime(started)},
		{Type: kube.PodStuck, Status: corev1.ConditionTrue},
	}}})
	if !pods.LastStart["node-1"].Equal(started) || len(pods.pods) != 1 {
		t.Errorf("the last starts are %v, and %d pods are kept", pods.LastStart, len(pods.pods))
	}
}

package diagnose

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestCrashLoopExcusesNoMoreThanTheKubeletsBackOff(t *testing.T) {
	now := time.Now()
	for ago, want := range map[time.Duration]Code{evidence.BackOff: "crash-loop", time.Hour: Unknown} {
		exit := &corev1.ContainerStateTerminated{ExitCode: 1, FinishedAt: metav1.NewTime(now.Add(-ago))}
		pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
			{Name: "app", RestartCount: 3, State: corev1.ContainerState{Terminated: exit}},
		}}}
		s := evidence.Snapshot{Subject: evidence.Subject{API: pod, Step: step.KubeletWait, Container: "app"}, Node: &evidence.Node{Now: now}}
		if got := Explain(s).Code; got != want {
			t.Errorf("%s after its exit the cause is %s, want %s", ago, got, want)
		}
	}
}

func TestConfigErrorSaysWhatIsMissing(t *testing.T) {
	for message, advice := range map[string]string{
		`secret "db" not found`:                                 "create it",
		`couldn't find key PW in ConfigMap shop/db`:             "add the key",
		`container has runAsNonRoot and image will run as root`: "runAsUser",
	} {
		waiting := &corev1.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: message}
		pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
			{Name: "app", State: corev1.ContainerState{Waiting: waiting}},
		}}}
		got := Explain(evidence.Snapshot{Subject: evidence.Subject{API: pod, Step: step.KubeletWait, Container: "app"}, Node: &evidence.Node{}})
		if !strings.HasSuffix(got.Summary, message) || !strings.Contains(got.Advice, advice) {
			t.Errorf("%s: the cause is %+v", message, got)
		}
	}
}

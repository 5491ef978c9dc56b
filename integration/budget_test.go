package integration

import (
	"context"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/jaeger"
)

func TestHungCallIsReportedWhileItHangs(t *testing.T) {
	t.Parallel()
	const budget, allowance = 3 * time.Second, 2 * time.Second
	n := lab.Start(t, lab.Options{Jaeger: true, Config: `
budgets: {RunPodSandbox: 3s}
tracing: {endpoint: "http://127.0.0.1:4318"} # the other nodes use gRPC
`})
	limited, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	warnings, err := n.Client.CoreV1().Events("").Watch(limited, metav1.ListOptions{
		FieldSelector: "reason=StepOverBudget", ResourceVersion: "0",
	})
	if err != nil {
		t.Fatal(err)
	}
	defer warnings.Stop()
	pod := n.Pod("web")
	hang := n.HangCNI(pod, lab.CNIHang{})
	n.Create(pod)

	arrived := map[string]time.Time{}
	for len(arrived) < 2 {
		change := <-warnings.ResultChan()
		event, ok := change.Object.(*corev1.Event)
		if !ok {
			t.Fatalf("the watch ended with warnings only for %v", arrived)
		}
		if kind := event.InvolvedObject.Kind; arrived[kind].IsZero() && strings.Contains(event.Message, "RunPodSandbox") {
			arrived[kind] = time.Now()
		}
	}
	for _, object := range []string{"pod/web", "node/" + lab.NodeName} {
		if described := n.Kubectl("describe", object); !strings.Contains(described, "StepOverBudget") {
			t.Errorf("kubectl describe %s lacks the warning:\n%s", object, described)
		}
	}
	n.WaitTrace(lab.TraceID(pod), "a marker span", func(spans jaeger.Spans) bool {
		return len(spans.From("crilens").Where(func(s jaeger.Span) bool { return strings.Contains(s.Name, "RunPodSandbox") })) > 0
	})
	n.WaitMetric(1, "crilens_steps_over_budget_total", "step=RunPodSandbox")
	if _, hangs := n.Machine.Process(hang.WaitHit()); !hangs {
		t.Fatal("the plugin ended before it was released")
	}

	hang.Lift()
	n.WaitRunning(pod)
	n.WaitPodEvent(pod, "StepFinished", "RunPodSandbox")
	var spans jaeger.Spans
	for _, call := range []string{"RunPodSandbox", "CreateContainer", "StartContainer"} {
		spans = n.WaitTrace(lab.TraceID(pod), call+" with containerd's spans beneath", func(spans jaeger.Spans) bool {
			ours := spans.From("crilens").Named(call)
			return len(ours) == 1 && len(spans.Under(ours[0]).From("containerd")) > 0
		})
	}

	// The clock is containerd's, so that crilens does not vouch for itself.
	began := spans.Under(spans.From("crilens").Named("RunPodSandbox")[0]).From("containerd")[0].Start
	for kind, at := range arrived {
		late := at.Sub(began.Add(budget))
		t.Logf("the %s had its warning %s after the budget", kind, late.Round(time.Millisecond))
		if late > allowance || late < -time.Second {
			t.Errorf("want it within %s", allowance)
		}
	}
}

package integration

import (
	"context"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

func TestPodLivesThroughTheProxy(t *testing.T) {
	t.Parallel()
	for version, node := range lab.ByRuntime(map[string]func(lab.T) *lab.Node{
		"2.4": lab.SharedDefaults,
		"1.6": func(t lab.T) *lab.Node { return lab.Start(t, lab.Options{Containerd: lab.Containerd16}) },
	}, map[string]func(lab.T) *lab.Node{"1.": lab.SharedDefaults}) {
		t.Run(string(lab.Runtime)+" "+version, func(t *testing.T) {
			t.Parallel()
			n := node(t)
			runtime, err := n.DialCRI(lab.ProxySocket).Version(context.Background(), &runtimeapi.VersionRequest{})
			if err != nil || !strings.HasPrefix(strings.TrimPrefix(runtime.RuntimeVersion, "v"), version) {
				t.Fatalf("the runtime behind the proxy is %v: %v", runtime, err)
			}

			pod := n.RunPod("web",
				lab.Image(n.NewImage("web", registry.RandomLayer(1<<20)).Ref),
				lab.Script(`echo serving; trap "exit 0" TERM; sleep 9999 & wait`),
				lab.PostStart(lab.Exec("touch", "/tmp/started")),
				lab.ReadinessProbe("test", "-e", "/tmp/started"),
				lab.PreStop(lab.Exec("true")))
			if got := n.Kubectl("exec", pod.Name, "--", "hostname"); got != "web\n" {
				t.Errorf("kubectl exec printed %q", got)
			}
			if got := n.Kubectl("logs", pod.Name); got != "serving\n" {
				t.Errorf("kubectl logs printed %q", got)
			}
			n.Delete(pod)
			n.WaitGone(pod)

			for _, step := range []string{"RunPodSandbox", "PullImage", "CreateContainer", "StartContainer", "ExecSync", "StopContainer"} {
				n.WaitMetric(1, "crilens_step_duration_seconds", "step="+step, "outcome=ok")
			}
			if events := append(n.PodEvents(pod), n.NodeEvents().Mentioning(n.Namespace+"/")...).FromCrilens(); len(events) > 0 {
				t.Errorf("a healthy pod raised events:\n%s", events)
			}
		})
	}
}

func TestStaticPodStartsWithAPIServerAndCollectorAway(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Jaeger: true, Config: "budgets: {RunPodSandbox: 1s}"})
	for _, away := range []struct {
		how  string
		take func(lab.Component)
	}{
		{"hanging", func(c lab.Component) { n.Freeze(c) }},
		{"stopped", n.Kill},
	} {
		away.take(lab.APIServer)
		away.take(lab.Jaeger)
		// As at boot, crilens and the kubelet start with both away.
		n.Stop(lab.Kubelet)
		n.Stop(lab.Crilens)
		n.Start(lab.Crilens)
		// A step over its budget gives crilens an event and a span that it cannot deliver.
		hang := n.HangCNI(n.Pod(lab.StaticName(away.how)), lab.CNIHang{})
		pod, _ := n.CreateStatic(n.Pod(away.how))
		n.Start(lab.Kubelet)

		n.WaitLog(lab.Crilens, "StepOverBudget", pod.Name)
		hang.Lift()
		n.WaitContainer(pod, lab.App)
	}
}

func TestStaticPodGetsItsEvents(t *testing.T) {
	t.Parallel()
	n := lab.Shared(t)
	hang := n.HangCNI(n.Pod(lab.StaticName("static")), lab.CNIHang{})
	pod, _ := n.CreateStatic(n.Pod("static"))
	n.WaitPod(pod, "mirrored", func(*corev1.Pod) bool { return true })
	n.Eventually("kubectl describe shows the warning", func() error {
		if described := n.Kubectl("describe", "pod", pod.Name); !strings.Contains(described, "StepOverBudget") {
			return fmt.Errorf("it shows:\n%s", described)
		}
		return nil
	})
	hang.Lift()
	n.WaitRunning(pod)
}

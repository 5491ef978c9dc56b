package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// It is not parallel, as a full node takes all of a small machine.
func TestFullNodeOfStuckPods(t *testing.T) {
	const pods = 110
	n := lab.Start(t, lab.Options{Config: "budgets: {RunPodSandbox: 5s}"})
	hang := n.HangCNI(nil, lab.CNIHang{})
	for i := range pods {
		n.Create(n.Pod(fmt.Sprint("web-", i)))
	}

	t.Run("each gets its event and the Node few", func(t *testing.T) {
		n := n.For(t)
		n.Eventually("each pod has its warning", func() error {
			warned := map[string]bool{}
			for _, event := range n.AllEvents().Reason("StepOverBudget").Mentioning("cni-hung") {
				if event.InvolvedObject.Kind == "Pod" {
					warned[event.InvolvedObject.Name] = true
				}
			}
			if len(warned) < pods {
				return fmt.Errorf("%d have", len(warned))
			}
			return nil
		})
		n.WaitNodeEvent("NodeStalled", "cni-hung")
		onNode, writes := n.NodeEvents().FromCrilens(), int32(0)
		for _, event := range n.AllEvents().FromCrilens() {
			writes += event.Count
		}
		t.Logf("%d stuck pods gave the Node %d events, and the API server at most %d writes", pods, len(onNode), writes)
		if len(onNode) > pods/3 || writes > 8*pods {
			t.Errorf("that is a flood:\n%s", onNode)
		}
	})

	t.Run("cutting them all leaves nothing behind", func(t *testing.T) {
		namespace, n := n.Namespace, n.For(t)
		if left := sandboxRemains(t, n); !strings.Contains(fmt.Sprint(left), "namespace") || !strings.Contains(fmt.Sprint(left), "address") {
			t.Fatalf("hanging calls hold no network namespace or address, so their absence would prove nothing: %v", left)
		}
		n.WriteConfig("budgets: {RunPodSandbox: 5s}\nenforce: {deadlines: {RunPodSandbox: 10s}}")
		n.Run("crilens", "reload")
		n.WaitMetric(100, "crilens_calls_cut_total", "step=RunPodSandbox")
		// The fault stays, so that no sandbox is ever made and then removed in the ordinary way.
		if err := n.Client.CoreV1().Pods(namespace).DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}); err != nil {
			t.Fatal(err)
		}
		n.Eventually("nothing is left of the sandboxes", func() error { return sandboxRemains(t, n) })
		t.Logf("%v calls were cut, of %d that hung", n.Metrics().Sum("crilens_calls_cut_total"), len(hang.Hits()))
	})
}

// sandboxRemains says what the node holds for sandboxes.
func sandboxRemains(t *testing.T, n *lab.Node) error {
	var left []error
	note := func(what string, count int) {
		if count > 0 {
			left = append(left, fmt.Errorf("%d × %s", count, what))
		}
	}
	sandboxes, err := n.CRI.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return err
	}
	note("sandbox", len(sandboxes.Items))
	for what, pattern := range map[string]string{"network namespace": "/run/netns/*", "IP address": "/var/lib/cni/networks/lab/10.*"} {
		found, err := filepath.Glob(n.Machine.Path(pattern))
		if err != nil {
			return err
		}
		note(what, len(found))
	}
	shims := 0
	for _, p := range n.Machine.Processes() {
		if name := filepath.Base(p.Argv[0]); strings.HasPrefix(name, "containerd-shim") || name == lab.CNIPlugin {
			shims++
		}
	}
	note("shim or plugin", shims)
	links, err := os.ReadFile(n.Machine.Path("/proc/1/net/dev"))
	note("veth", strings.Count(string(links), "veth"))
	return errors.Join(append(left, err)...)
}

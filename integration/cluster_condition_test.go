package integration

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// TestNodeConditionIsSteadyAndNeverStale has what TestHelmChart, which sets and clears the condition, leaves out.
func TestNodeConditionIsSteadyAndNeverStale(t *testing.T) {
	t.Parallel()
	const budgets = "budgets: {RunPodSandbox: 3s, PullQueue: 3s}\n"
	n := lab.StartSystemd(t, lab.Options{Config: budgets + "enforce: {deadlines: {RunPodSandbox: 10s}}"})
	n.Run("crilens", "install")
	hang := n.HangCNI(nil, lab.CNIHang{})
	var stuck []*corev1.Pod
	for i := range 3 {
		stuck = append(stuck, n.Create(n.Pod(fmt.Sprint("web-", i))))
	}
	waitCondition(t, n, corev1.ConditionTrue, "CNIHung")
	stalled := conditionIs(t, n, corev1.ConditionTrue, "CNIHung")
	since := stalledCondition(t, n).LastTransitionTime

	// Without a deadline the same happens every four minutes, when the kubelet gives its call up.
	for _, pod := range stuck {
		n.WaitPodEvent(pod, "DeadlineEnforced")
	}
	n.Eventually("the kubelet has tried again", func() error {
		if pods := n.Metrics().Sum("crilens_stuck_pods", "cause=cni-hung"); pods != 3 {
			t.Fatalf("%v pods count as stuck on the plugin between attempts, which makes an alert start over", pods)
		}
		if hits := hang.Hits(); len(hits) < 2*len(stuck) {
			return fmt.Errorf("the plugin has run %d times", len(hits))
		}
		return nil
	})
	n.WriteConfig(budgets)
	n.Run("crilens", "reload")
	n.Throughout(15*time.Second, "a new observer keeps the condition", stalled)
	if now := stalledCondition(t, n).LastTransitionTime; !now.Equal(&since) {
		t.Errorf("the condition flapped: it has been True since %s, and not %s", now, since)
	}

	// The hung calls keep the kubelet connected to the old relay, while its new ones go direct.
	requireMentions(t, n.Run("crilens", "bypass", "on"), "still finishing", "RunPodSandbox")
	n.WaitNodeEvent("ProxyBypassed")
	waitCondition(t, n, "", "")
	requireMentions(t, n.Run("crilens", "bypass", "off"), "--restart-kubelet")
	hang.Lift()
	for _, pod := range stuck {
		n.WaitRunning(pod)
	}
	n.Run("crilens", "bypass", "off", "--restart-kubelet")
	waitCondition(t, n, corev1.ConditionFalse, "RuntimeNotStalled")

	image := n.StalledImage("head")
	n.Create(n.Pod("head", lab.Image(image.Ref)))
	n.WaitStalled(image)
	n.Create(n.Pod("queued", lab.Image(n.NewImage("queued").Ref)))
	waitCondition(t, n, corev1.ConditionTrue, "PullQueued")
	n.Run("systemctl", "stop", "crilens")
	waitCondition(t, n, "", "")
}

// stalledCondition is zero if the Node has none.
func stalledCondition(t *testing.T, n *lab.Node) corev1.NodeCondition {
	t.Helper()
	node, err := n.Client.CoreV1().Nodes().Get(context.Background(), lab.NodeName, metav1.GetOptions{})
	if err != nil {
		t.Fatal(err)
	}
	for _, condition := range node.Status.Conditions {
		if condition.Type == "RuntimeStalled" {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

// conditionIs takes an empty status and reason for a condition that is absent.
func conditionIs(t *testing.T, n *lab.Node, status corev1.ConditionStatus, reason string) func() error {
	return func() error {
		if got := stalledCondition(t, n); got.Status != status || got.Reason != reason {
			return fmt.Errorf("it is %+v", got)
		}
		return nil
	}
}

func waitCondition(t *testing.T, n *lab.Node, status corev1.ConditionStatus, reason string) {
	t.Helper()
	n.Eventually(fmt.Sprintf("RuntimeStalled is %q, for the reason %q", status, reason), conditionIs(t, n, status, reason))
}

package integration

import (
	"context"
	"fmt"
	"strings"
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

// TestConditionsInEachMode has the Node's condition, its metric and its alert agree, and then takes the conditions away.
func TestConditionsInEachMode(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"proxy", "observe"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			n := lab.StartSystemd(t, lab.Options{Config: "metricsAddress: ':9464'\nbudgets: {RunPodSandbox: 3s, PullImage: 3s, PullQueue: 3s}\n"})
			n.Run("crilens", "install", "--mode", mode)
			n.Kubectl("label", "node", lab.NodeName, "crilens=enabled")
			prometheus := startPrometheus(t, n)
			laterPodsClearTheNode(t, prometheus)

			image := n.StalledImage("head")
			n.Create(n.Pod("head", lab.Image(image.Ref)))
			n.WaitStalled(image)
			var queued []*corev1.Pod
			for _, name := range []string{"first", "second", "third"} {
				queued = append(queued, n.Create(n.Pod(name, lab.Image(n.NewImage(name).Ref))))
			}
			waitCondition(t, n, corev1.ConditionTrue, "PullQueued")
			prometheus.waitSeries(`ALERTS{alertname="CrilensNodeStalled", cause="pull-queued"}`)
			waitPodStuck(n, queued[0], "PullQueued")

			stopWithoutTheAPIServer(t, n, mode, queued[0])
			image.Lift()
			n.WaitRunning(queued[0])
			n.Run("crilens", "install", "--mode", mode)
			waitPodStuck(n, queued[0], "")
			waitCondition(t, n, corev1.ConditionFalse, "RuntimeNotStalled")

			retireWithoutTheKubelet(t, n, mode)
		})
	}
}

func laterPodsClearTheNode(t *testing.T, p prometheus) {
	n := p.n
	var hangs []*lab.Fault
	var stuck []*corev1.Pod
	for i := range 3 {
		pod := n.Pod(fmt.Sprint("web-", i))
		hangs = append(hangs, n.HangCNI(pod, lab.CNIHang{}))
		stuck = append(stuck, n.Create(pod))
	}
	waitCondition(t, n, corev1.ConditionTrue, "CNIHung")
	p.waitSeries(`ALERTS{alertname="CrilensNodeStalled", cause="cni-hung"}`)

	n.RunPod("later-0")
	n.RunPod("later-1")
	waitCondition(t, n, corev1.ConditionFalse, "RuntimeNotStalled")
	p.waitSeries(`absent(ALERTS{alertname="CrilensNodeStalled"})`)
	n.Run("crilens", "reload")
	n.WaitMetric(3, "crilens_stuck_pods", "cause=cni-hung")
	n.Throughout(5*time.Second, "a new observer knows of the later pods too", conditionIs(t, n, corev1.ConditionFalse, "RuntimeNotStalled"))
	for i, hang := range hangs {
		hang.Lift()
		n.WaitRunning(stuck[i])
	}
}

// stopWithoutTheAPIServer uninstalls crilens, and leaves the conditions of a stalled node.
func stopWithoutTheAPIServer(t *testing.T, n *lab.Node, mode string, stuck *corev1.Pod) {
	frozen := n.Freeze(lab.APIServer)
	if mode == "observe" {
		n.Run("systemctl", "stop", "crilens")
		n.WaitLog(lab.Crilens, `run "crilens retire"`)
		if status := n.UnitProperty("crilens", "ExecMainStatus"); status != "1" {
			t.Errorf("an observer that left its conditions exited with %s", status)
		}
	}
	got := n.Try("crilens", "uninstall", "--no-restart")
	if got.Status != 1 || !strings.Contains(got.Stdout, "is uninstalled") || !strings.Contains(got.Stderr, `run "crilens retire"`) {
		t.Errorf("an uninstall that left the conditions: %+v", got)
	}
	frozen.Lift()
	if podStuck(n.Get(stuck)).Type == "" {
		t.Fatal("the pod has lost its condition, so its absence later would prove nothing")
	}
}

func retireWithoutTheKubelet(t *testing.T, n *lab.Node, mode string) {
	pod := n.Pod("left")
	n.HangCNI(pod, lab.CNIHang{})
	n.Create(pod)
	waitPodStuck(n, pod, "CNIHung")
	n.Run("systemctl", "stop", "kubelet")
	const unit = lab.VendorUnits + "/kubelet.service"
	n.Run("mv", unit, "/opt/kubelet.service")
	n.Run("systemctl", "stop", "crilens")
	if got := n.Try("crilens", "retire"); got.Status != 1 || !strings.Contains(got.Stderr, "--kubeconfig") || podStuck(n.Get(pod)).Type == "" {
		t.Errorf("with no kubeconfig to be found: %+v, and the pod has %+v", got, podStuck(n.Get(pod)))
	}
	// One of the two ways to a kubeconfig for each node.
	if mode == "observe" {
		n.Run("crilens", "retire", "--kubeconfig", lab.AdminKubeconfig, "--node-name", lab.NodeName)
	} else {
		n.Run("mv", "/opt/kubelet.service", unit)
		n.Run("crilens", "retire")
	}
	requireNoConditions(t, n, pod)
}

func requireNoConditions(t *testing.T, n *lab.Node, pod *corev1.Pod) {
	t.Helper()
	if onPod, onNode := podStuck(n.Get(pod)), stalledCondition(t, n); onPod.Type != "" || onNode.Type != "" {
		t.Errorf("conditions are left: %+v, %+v", onPod, onNode)
	}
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

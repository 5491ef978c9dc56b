package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

// TestWhatReadersOfTheAPIAreTold is one story on a node in each mode, to save booting one for each part.
func TestWhatReadersOfTheAPIAreTold(t *testing.T) {
	t.Parallel()
	for _, mode := range []config.Mode{config.Proxy, config.Observe} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Mode: mode})
			n.InstallPlugin()
			dropsACauseThatTheNodeWithdraws(t, n)
			hang := n.HangCNI(nil, lab.CNIHang{Lock: true})
			var pods []*corev1.Pod
			for i := range 3 {
				pods = append(pods, n.Create(n.Pod(fmt.Sprint("ledger-", i))))
			}
			showsATenantNothingOfAnother(t, n)
			if mode == config.Observe { // without the proxy, the pods can start while crilens is away
				believesNoConditionThatIsLeftBehind(t, n, hang, pods)
				return
			}
			hang.Lift()
			for _, pod := range pods {
				n.WaitRunning(pod)
			}
			keepsTheKernelsErrorReadable(t, n)
		})
	}
}

func asOperator(n *lab.Node, args ...string) string {
	text := n.Run(append([]string{"env", "KUBECONFIG=" + lab.AdminKubeconfig, "kubectl", "crilens", "-n", n.Namespace}, args...)...)
	return strings.Join(strings.Fields(text), " ")
}

func waitOperatorReads(n *lab.Node, text string, args ...string) {
	n.Eventually("the plugin says "+text, func() error {
		if got := asOperator(n, args...); !strings.Contains(got, text) {
			return errors.New(got)
		}
		return nil
	})
}

func dropsACauseThatTheNodeWithdraws(t *testing.T, n *lab.Node) {
	// The name is too long for the pod's log directory, so the kubelet makes no call, and only its log says why.
	pod := n.Create(n.Pod(strings.Repeat("a", 251)))
	n.WaitPod(pod, "taken up", func(pod *corev1.Pod) bool { return pod.Status.StartTime != nil })
	stopped := n.Freeze(lab.Kubelet)
	waitOperatorReads(n, "Cause kubelet-stalled", "explain", pod.Name)
	stopped.Lift()
	n.Eventually("the plugin has dropped that cause", func() error {
		got := asOperator(n, "explain", pod.Name)
		return check(strings.Contains(got, "Cause unknown") || strings.Contains(got, "Cause retry-loop") && strings.Contains(got, "file name too long"), "%s", got)
	})
	requireMentions(t, n.PodEvents(pod).FromCrilens().String(), "(kubelet-stalled)") // the older word is still there
	n.ForceDelete(pod)
}

func showsATenantNothingOfAnother(t *testing.T, n *lab.Node) {
	tenant := n.NewUser("tenant")
	n.Kubectl("-n", "default", "create", "role", "reader", "--verb=get,list", "--resource=pods,events")
	n.Kubectl("-n", "default", "create", "rolebinding", "reader", "--role=reader", "--user=tenant")
	n.WaitNodeEvent("StepOverBudget", "ledger-0", "xtables")
	n.WaitNodeEvent("NodeStalled")

	seen := n.Run("kubectl", "--kubeconfig", tenant, "-n", "default", "get", "events", "-o", "json")
	requireMentions(t, seen, "NodeHasSufficientMemory") // the kubelet's own event of the Node
	for _, text := range []string{"crilens", "ledger", "xtables"} {
		if strings.Contains(seen, text) {
			t.Errorf("a reader of the namespace default sees %q: %s", text, seen)
		}
	}
	requireMentions(t, n.Kubectl("describe", "node", n.Name), "StepOverBudget", "xtables")
	waitOperatorReads(n, "xtables", "explain", "ledger-0")
}

func believesNoConditionThatIsLeftBehind(t *testing.T, n *lab.Node, hang *lab.Fault, pods []*corev1.Pod) {
	waitOperatorReads(n, "Node cni-hung", "status", "-A")
	waitOperatorReads(n, "3 pods stuck", "status")
	n.Kill(lab.Crilens)
	hang.Lift()
	for _, pod := range pods {
		n.WaitRunning(pod)
	}
	requireMentions(t, n.Kubectl("get", "pod", "ledger-0", "-o", "jsonpath={.status.conditions[*].type}"), "PodStuck")
	requireMentions(t, n.Kubectl("get", "node", n.Name, "-o", `jsonpath={.status.conditions[?(@.type=="RuntimeStalled")].status}`), "True")

	if got := asOperator(n, "status", "-A"); got != "No pod is stuck, starting or stopping in all namespaces" {
		t.Errorf("the plugin says: %s", got)
	}
	requireMentions(t, asOperator(n, "explain", "ledger-0"), "nothing holds it up")
}

// keepsTheKernelsErrorReadable puts containerd's snapshots on overlayfs, which the kernel refuses as an upper layer.
func keepsTheKernelsErrorReadable(t *testing.T, n *lab.Node) {
	n.Run("sh", "-ec", `mkdir /run/nested; mount -t tmpfs tmpfs /run/nested; mkdir /run/nested/upper /run/nested/work
		mount -t overlay -o "lowerdir=$0,upperdir=/run/nested/upper,workdir=/run/nested/work" overlay "$0"`,
		"/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots")
	pod := n.Create(n.Pod("nested"))
	const readable = "failed to mount rootfs component: mount source: <name>, target: <path>, fstype: overlay, flags: 0, data: "
	n.WaitPodEvent(pod, "FailedCreatePodSandBox", "fstype: overlay")
	explanation := n.WaitExplain(pod, "quotes the error", func(e lab.Explanation) bool { return strings.Contains(e.Cause.Summary, "rootfs") })
	requireMentions(t, explanation.Cause.Summary, readable, "err: invalid argument")
	requireMentions(t, fmt.Sprint(explanation.Cause.Evidence), "upperdir=/var/lib/containerd/")
	waitOperatorReads(n, readable, "explain", "nested")
	t.Log(n.Run("crilens", "explain", pod.Namespace+"/"+pod.Name), asOperator(n, "explain", "nested"))
}

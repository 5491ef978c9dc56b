package integration

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

const absentImage = registry.Host + "/absent:v1"

// The plugin's JSON, as docs/kubectl.md has it.
type (
	pluginOwner struct{ Kind, Name string }
	pluginPod   struct {
		lab.Explanation
		Owner pluginOwner
		Notes []string
	}
	pluginGroup struct {
		Code, Node string
		Lasting    bool
		Pods       []struct{ Name string }
		Owners     []pluginOwner
		Nodes      []string
	}
	pluginStatus struct {
		Notes              []string
		NodeCauses, Causes []pluginGroup
		Pods               []pluginPod
	}
)

func (s pluginStatus) pod(name string) pluginPod {
	for _, pod := range s.Pods {
		if pod.Pod.Name == name {
			return pod
		}
	}
	return pluginPod{}
}

// twoNodes has a node in each mode. The tenant may only read the pods and events of the test's namespace.
type twoNodes struct {
	*lab.Node
	second        *lab.Node
	t             *testing.T
	tenant, admin string
}

// TestKubectlPlugin is one story, since each part needs the cluster that the one before leaves.
func TestKubectlPlugin(t *testing.T) {
	t.Parallel()
	options := lab.Options{Config: lab.ShortBudgets, ParallelPulls: true, Kubelet: "nodeLeaseDurationSeconds: 8"}
	first, second := options, options
	first.Controllers, first.ControllerManager, second.Mode = true, "--node-monitor-grace-period=20s --node-monitor-period=1s", config.Observe
	n := lab.Start(t, first)
	c := twoNodes{n, n.AddNode(second), t, n.NewUser("tenant"), n.NewUser("operator")}
	n.InstallPlugin()
	n.Kubectl("create", "role", "reader", "--verb=get,list,watch", "--resource=pods,events")
	n.Kubectl("create", "rolebinding", "reader", "--role=reader", "--user=tenant")
	n.Kubectl("create", "clusterrolebinding", "operator", "--clusterrole=cluster-admin", "--user=operator")
	c.second.RunPod("healthy")

	c.namesFourCausesOnBoth()
	c.explainsWhatTheAPIProves()
	c.looksAtANodeWithoutCrilens()
	c.asksTheChart()
	c.second.Kill(lab.Kubelet)
	c.removesItsPodOnInterrupt()
	c.watches()
	c.completes()
	c.saysTheNodeIsUnreachable()
}

func (c twoNodes) command(kubeconfig string, args ...string) []string {
	return append([]string{"env", "KUBECONFIG=" + kubeconfig, "kubectl", "crilens"}, args...)
}

func (c twoNodes) text(kubeconfig string, args ...string) string {
	c.t.Helper()
	text := c.Run(c.command(kubeconfig, args...)...)
	if testing.Verbose() {
		fmt.Fprintf(c.t.Output(), "$ kubectl crilens %s\n%s\n", strings.Join(args, " "), text)
	}
	return strings.Join(strings.Fields(text), " ")
}

func pluginJSON[Answer any](c twoNodes, kubeconfig string, args ...string) (answer Answer) {
	c.t.Helper()
	if err := json.Unmarshal([]byte(c.Run(c.command(kubeconfig, append(args, "-o", "json")...)...)), &answer); err != nil {
		c.t.Fatal(err)
	}
	return answer
}

// waitCauses waits until one status has the code for each of the pods.
func (c twoNodes) waitCauses(kubeconfig string, codes map[string]string) (status pluginStatus) {
	c.t.Helper()
	c.Eventually("the plugin names the causes", func() (err error) {
		status = pluginJSON[pluginStatus](c, kubeconfig, "status")
		for name, code := range codes {
			if got := status.pod(name); got.Cause.Code != code {
				err = errors.Join(err, fmt.Errorf("%s: want %s, got %q %s%s", name, code, got.Cause.Code, got.Cause.Summary, got.Doing))
			}
		}
		return err
	})
	return status
}

func (c twoNodes) namesFourCausesOnBoth() {
	t, nodes, codes := c.t, []*lab.Node{c.Node, c.second}, map[string]string{}
	for _, n := range nodes {
		image := n.StalledImage("big-" + n.Name)
		n.Create(n.Pod("pull-"+n.Name, lab.Image(image.Ref)))
		n.Create(n.Pod("hook-"+n.Name, lab.PostStart(lab.Exec("sleep", "600"))))
		codes["pull-"+n.Name], codes["hook-"+n.Name], codes["csi-"+n.Name] = "pull-stalled", "hook-hung", "csi-hung"
	}
	c.Create(c.Pod("crashing", lab.Script("exit 3")))
	c.Create(c.Pod("typo", lab.Image(absentImage)))
	for _, n := range nodes {
		driver := n.NewCSIDriver(false).Run()
		volume := driver.NewVolume()
		driver.Break(plugin.DriverFault{Call: "NodeStageVolume", Object: volume.Handle})
		n.Create(n.Pod("csi-"+n.Name, volume.As("data")))
	}
	c.waitCauses(c.tenant, map[string]string{"crashing": "crash-loop"})
	c.Delete(c.Pod("crashing"))
	c.waitCauses(c.tenant, map[string]string{"hook-lab": "hook-hung", "hook-lab-2": "hook-hung", "typo": "pull-failed"})
	for _, n := range nodes {
		n.HangCNI(nil, lab.CNIHang{Lock: true})
		n.Deploy(n.Pod("web-"+n.Name), 3)
	}
	c.waitCauses(c.tenant, codes)

	c.Eventually("six pods behind one plugin are one entry", func() error {
		groups := slices.DeleteFunc(pluginJSON[pluginStatus](c, c.tenant, "status").Causes, func(g pluginGroup) bool { return g.Code != "cni-hung" })
		if len(groups) != 1 || len(groups[0].Pods) != 6 || !slices.Equal(groups[0].Nodes, []string{"lab", "lab-2"}) ||
			!slices.Contains(groups[0].Owners, pluginOwner{"Deployment", "web-lab-2"}) {
			return fmt.Errorf("%+v", groups)
		}
		return nil
	})
	requireMentions(t, c.text(c.tenant, "status"), "12 pods stuck", "web-lab (Deployment): 3 pods", "Nodes lab, lab-2")
	if narrow := pluginJSON[pluginStatus](c, c.admin, "status", "-A", "--node", "lab-2", "-l", "app"); len(narrow.Pods) != 3 || narrow.Pods[0].Node != "lab-2" {
		t.Errorf("--node and -l select %+v", narrow.Pods)
	}
	if all := c.Try(c.command(c.tenant, "status", "-A")...); all.Status != 1 || !strings.Contains(all.Stderr, "with -n") {
		t.Errorf("a tenant who asks for all namespaces gets %+v", all)
	}

	for _, n := range nodes {
		for _, name := range []string{"hook-" + n.Name, "csi-" + n.Name} {
			got, want := pluginJSON[pluginPod](c, c.tenant, "explain", name), n.Explain(n.Pod(name))
			if got.Node != n.Name || got.Step != want.Step || got.Cause.Summary != want.Cause.Summary || got.BudgetSeconds != want.BudgetSeconds ||
				got.Since.Sub(want.Since).Abs() > lab.ShortBudget {
				t.Errorf("the plugin says %+v, and the node %+v", got, want)
			}
		}
		forTenant := c.text(c.tenant, "explain", "deploy/web-"+n.Name)
		requireMentions(t, forTenant, "3 pods stuck", "cni-hung: CNI plugin "+lab.CNIPlugin, "the right to list events in namespace kube-system")
		if strings.Contains(forTenant, "xtables") {
			t.Errorf("a tenant is shown the node's files: %s", forTenant)
		}
		requireMentions(t, c.text(c.admin, "explain", "deploy/web-"+n.Name), "xtables", "is held by iptables-restore", "ps -o pid")
	}
	c.Eventually("the stalled nodes are named", func() error {
		if stalled := pluginJSON[pluginStatus](c, c.admin, "status", "-A").NodeCauses; len(stalled) != 2 || stalled[1].Node != "lab-2" {
			return fmt.Errorf("%+v", stalled)
		}
		return nil
	})
	c.text(c.admin, "status", "-A")
}

func (c twoNodes) explainsWhatTheAPIProves() {
	c.Create(c.Pod("huge", func(pod *corev1.Pod) {
		pod.Spec.NodeName, pod.Spec.Containers[0].Resources.Requests = "", corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4096")}
	}))
	c.waitCauses(c.tenant, map[string]string{"huge": "unscheduled"})
	requireMentions(c.t, c.text(c.tenant, "explain", "huge"), "waiting for a node", "2 Insufficient cpu", "lower the pod's requests")
	advice := pluginJSON[pluginPod](c, c.tenant, "explain", "pod/huge").Cause.Command
	requireMentions(c.t, c.Run("env", "KUBECONFIG="+c.tenant, "sh", "-c", advice), "4096")
	requireMentions(c.t, c.text(c.tenant, "explain", "typo"), "was not found in the registry")
	requireMentions(c.t, c.text(c.tenant, "explain", "healthy"), "nothing holds it up")

	c.Deploy(c.Pod("refused", func(pod *corev1.Pod) { pod.Spec.PriorityClassName = "absent" }), 1)
	c.Eventually("a workload without pods is explained", func() error {
		if got := c.Try(c.command(c.tenant, "explain", "deployments.apps/refused")...); !strings.Contains(got.Stdout, "PriorityClass") {
			return fmt.Errorf("%+v", got)
		}
		return nil
	})
}

func (c twoNodes) debugPods() string {
	return c.Run("kubectl", "get", "pods", "-A", "-l", "app.kubernetes.io/name=crilens-debug", "-o", "name")
}

func (c twoNodes) looksAtANodeWithoutCrilens() {
	t, n := c.t, c.second
	dir := "/var/lib/image"
	n.Mkdir(dir)
	packImage(t, filepath.Join(n.Machine.Dir, dir), chartImage+":v1", n.Machine.Path(lab.CrilensProgram))
	n.Run("sh", "-c", `tar -C "$0" -c . | ctr -n k8s.io images import -`, dir)
	n.Stop(lab.Crilens)
	n.Run("crilens", "retire")
	if got := pluginJSON[pluginPod](c, c.tenant, "explain", "hook-lab-2"); got.Cause.Code == "hook-hung" {
		t.Errorf("a warning outlasts its condition: %+v", got)
	}

	n.WaitPod(n.Create(n.Pod("late")), "taken up", func(pod *corev1.Pod) bool { return pod.Status.StartTime != nil })
	requireMentions(t, c.text(c.admin, "explain", "late"), "ContainerCreating", "no sign of crilens on node lab-2", "late --debug-node")
	if made := c.Run("kubectl", "get", "events", "-A"); strings.Contains(made, "crilens-debug") {
		t.Errorf("a pod was started without --debug-node:\n%s", made)
	}
	requireMentions(t, c.Try(c.command(c.admin, "explain", "late", "--debug-node")...).Stderr, "--image")
	debug := []string{"explain", "late", "--debug-node", "--image", chartImage + ":v1"}
	requireMentions(t, c.Try(c.command(c.tenant, debug...)...).Stderr, "forbidden")
	c.Eventually("a snapshot names the cause, once the budget has passed", func() error {
		if got := pluginJSON[pluginPod](c, c.admin, debug...); got.Source != "snapshot" || got.Cause.Code != "cni-hung" || len(got.Cause.Evidence) == 0 {
			return fmt.Errorf("%+v", got)
		}
		return nil
	})
	if got := c.Try(c.command(c.admin, "explain", "late", "--debug-node", "--image", absentImage)...); got.Status != 1 {
		t.Errorf("an image that does not exist gives %+v", got)
	}
	if left := c.debugPods(); left != "" {
		t.Errorf("left behind: %s", left)
	}
}

func (c twoNodes) asksTheChart() {
	c.LinkPrograms(lab.Tool(c.t, "helm"), "/usr/local/bin")
	c.Run("helm", "install", "crilens", deployPath(c.t, "chart"), "-n", "crilens", "--create-namespace", "--set",
		"mode=observe,image="+chartImage+`:v1,nodeSelector.kubernetes\.io/hostname=lab-2,config.budgets.RunPodSandbox=5s,config.events.node=false`)
	snapshot := c.Try(c.command(c.admin, "status", "--node", "lab-2", "--debug-node")...)
	requireMentions(c.t, snapshot.Stderr, "Removed pod crilens/crilens-debug-")
	requireMentions(c.t, snapshot.Stdout, "cni-hung", "ps -o pid")
	c.Eventually("the chart's pod answers", func() error {
		if got := pluginJSON[pluginPod](c, c.admin, "explain", "late"); got.Source != "observer" || got.Cause.Code != "cni-hung" || len(got.Timeline) == 0 {
			return fmt.Errorf("%+v", got)
		}
		return nil
	})
	c.text(c.admin, "explain", "late")
	// An observer would tell of its kubelet's end, and this node is to fall silent altogether.
	c.Run("helm", "uninstall", "crilens", "-n", "crilens", "--cascade=foreground", "--wait")
}

// start runs the plugin in the background, and returns its PID and a way to read its output.
func (c twoNodes) start(kubeconfig string, args ...string) (pid int, output func() string) {
	c.t.Helper()
	log := "/var/log/lab/plugin-" + args[0] + ".log"
	pid, err := c.Machine.Spawn(log, nil, c.command(kubeconfig, args...)...)
	if err != nil {
		c.t.Fatal(err)
	}
	return pid, func() string { return c.ReadFile(log) }
}

func (c twoNodes) interrupt(pid int) {
	c.t.Helper()
	if err := c.SignalProcess(pid, syscall.SIGINT); err != nil {
		c.t.Fatal(err)
	}
	c.WaitExited(pid)
}

func (c twoNodes) removesItsPodOnInterrupt() {
	image := c.StalledImage("slow")
	pid, output := c.start(c.admin, "explain", "hook-lab", "--debug-node", "--image", image.Ref)
	c.WaitStalled(image)
	if c.debugPods() == "" {
		c.t.Fatalf("there is no pod to remove: %s", output())
	}
	c.interrupt(pid)
	requireMentions(c.t, output(), "Removed pod", "interrupted")
	if left := c.debugPods(); left != "" {
		c.t.Errorf("left behind: %s", left)
	}
}

func (c twoNodes) watches() {
	pid, output := c.start(c.tenant, "status", "--watch")
	shows := func(text string) {
		c.Eventually("the watch shows "+text, func() error {
			if !strings.Contains(output(), text) {
				return errors.New(output())
			}
			return nil
		})
	}
	shows("/huge is starting")
	c.Delete(c.Pod("huge"))
	shows("/huge waits no longer")
	c.Create(c.Pod("gated", func(pod *corev1.Pod) {
		pod.Spec.NodeName, pod.Spec.SchedulingGates = "", []corev1.PodSchedulingGate{{Name: "example.com/quota"}}
	}))
	shows("the gate example.com/quota")
	c.interrupt(pid)
	if text := output(); strings.Contains(text, "error") {
		c.t.Errorf("the watch did not end quietly:\n%s", text)
	}
}

func (c twoNodes) completes() {
	c.Run("ln", "-s", "kubectl-crilens", "/usr/local/bin/kubectl_complete-crilens")
	for typed, want := range map[string]string{
		"explain hook":             "hook-lab hook-lab-2",
		"explain deploy/web":       "deploy/web-lab deploy/web-lab-2",
		"status --node lab-":       "lab-2",
		"status --namespace defau": "default",
		"stat":                     "status",
	} {
		cmd := c.Command(context.Background(), append([]string{"env", "KUBECONFIG=" + c.admin, "kubectl", "__complete", "crilens"}, strings.Fields(typed)...)...)
		out, err := cmd.Output()
		var words []string
		for line := range strings.Lines(string(out)) {
			if !strings.HasPrefix(line, ":") {
				words = append(words, strings.Fields(line)[0])
			}
		}
		if err != nil || strings.Join(words, " ") != want {
			c.t.Errorf("%q completes to %q, not %q: %v", typed, out, want, err)
		}
	}
}

func (c twoNodes) saysTheNodeIsUnreachable() {
	c.waitCauses(c.admin, map[string]string{"healthy": "kubelet-disconnected", "late": "kubelet-disconnected", "hook-lab": "hook-hung"})
	requireMentions(c.t, c.text(c.admin, "explain", "healthy"), "node lab-2 is unreachable", "forced deletion would not stop")
	c.waitCauses(c.tenant, map[string]string{"healthy": "unknown"})
	c.Eventually("the tenant is told too", func() error {
		if got := pluginJSON[pluginPod](c, c.tenant, "explain", "healthy"); !strings.Contains(got.Cause.Summary, "node lab-2 is unreachable or not ready") {
			return fmt.Errorf("%+v", got)
		}
		return nil
	})
	requireMentions(c.t, c.Try(c.command(c.admin, "explain", "late", "--debug-node")...).Stderr, "no pod can start there")
}

package integration

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const chartImage = "registry.example.com/crilens"

// cluster is a node that has never had crilens, with helm and the commands of docs/cluster.md.
type cluster struct {
	*lab.Node
	t    *testing.T
	page *manual
}

// TestHelmChart is one story, since each part needs the node that the one before leaves.
func TestHelmChart(t *testing.T) {
	t.Parallel()
	n := lab.StartSystemd(t, lab.Options{Controllers: true})
	c := cluster{n, t, openManual(t, n, "cluster.md", "node-1", lab.NodeName, "shop/", n.Namespace+"/")}
	n.LinkPrograms(lab.Tool(t, "helm"), "/usr/local/bin")
	c.importImages()
	n.Run("rm", "-r", lab.CrilensProgram, filepath.Dir(lab.CrilensConfig))
	before, running := nodeFiles(n), n.RunPod("running")

	c.observesWithoutHelm()
	collector := startKeyedCollector(t, n)
	c.observesFromItsPod(collector)
	requireFiles(t, n, before)

	c.page.run("kubectl label")
	c.waitAgent(nil)
	n.Run("crilens", "doctor")
	kubelet, noCallFailed := n.PID(lab.Kubelet), watchKubeletCalls(t, n)
	c.givesTheServiceAKey(collector)
	c.upgrades()
	c.losesItsPod()
	noCallFailed()
	if n.PID(lab.Kubelet) != kubelet {
		t.Error("the kubelet was restarted after the first install")
	}
	c.watchesAHungPlugin()
	c.bypassesThroughItsPod()

	c.switchesModes(before)

	c.page.run("uninstall=true")
	c.waitNoAgent()
	if n.Try("test", "-e", historyDir).Status == 0 {
		t.Error("the history is left")
	}
	requireFiles(t, n, before)
	if left := serviceProcesses(n); left != nil || stalledCondition(t, n).Type != "" {
		t.Errorf("these are left: %s, and the condition %+v", left, stalledCondition(t, n))
	}
	n.RunPod("after")
	requireUntouched(t, n, running)
	requireNeverNotReady(t, n)
	c.page.requireAllRun("make image")
}

// importImages gives containerd the images v1 and v2, whose binaries differ in their last bytes.
func (c cluster) importImages() {
	c.t.Helper()
	for _, tag := range []string{"v1", "v2"} {
		dir := "/var/lib/images/" + tag
		c.Mkdir(dir)
		c.Run("sh", "-c", `{ cat "$0"; echo "$1"; } >"$2.binary"`, lab.CrilensProgram, tag, dir)
		onHost := filepath.Join(c.Machine.Dir, dir)
		packImage(c.t, onHost, chartImage+":"+tag, onHost+".binary")
		c.Run("sh", "-c", `tar -C "$0" -c . | ctr -n k8s.io images import -`, dir)
	}
}

// packImage writes the chart's image into a folder of the host.
func packImage(t *testing.T, dir, ref, binary string) {
	t.Helper()
	pack := exec.Command("go", "-C", filepath.Join(lab.Checkout(t), "tools", "image"), "run", ".", "-o", dir, ref, binary)
	pack.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := pack.CombinedOutput(); err != nil {
		t.Fatalf("packing the image: %v\n%s", err, out)
	}
}

func (c cluster) waitNoAgent() {
	c.t.Helper()
	c.Eventually("the chart's pod is gone", func() error {
		if pods := c.agents(); len(pods) > 0 {
			return errors.New("it is still there")
		}
		return nil
	})
}

func (c cluster) agents() []corev1.Pod {
	c.t.Helper()
	pods, err := c.Client.CoreV1().Pods("crilens").List(context.Background(), metav1.ListOptions{})
	if err != nil {
		c.t.Fatal(err)
	}
	return pods.Items
}

// nextAgent waits for a pod of the chart other than old, which may be nil.
func (c cluster) nextAgent(old *corev1.Pod) (pod *corev1.Pod) {
	c.t.Helper()
	c.Eventually("the chart has a new pod", func() error {
		pods := c.agents()
		if len(pods) != 1 || old != nil && pods[0].UID == old.UID {
			return fmt.Errorf("it has %d, or still the old one", len(pods))
		}
		pod = &pods[0]
		return nil
	})
	return pod
}

func (c cluster) waitAgent(old *corev1.Pod) *corev1.Pod {
	c.t.Helper()
	pod := c.nextAgent(old)
	defer func() {
		if c.t.Failed() {
			c.t.Log(c.Try("kubectl", "-n", "crilens", "logs", pod.Name))
		}
	}()
	return c.WaitRunning(pod)
}

// set upgrades the release, and returns the pod that is being replaced.
func (c cluster) set(values string) *corev1.Pod {
	c.t.Helper()
	old := c.nextAgent(nil)
	c.Run("helm", "upgrade", "crilens", deployPath(c.t, "chart"), "-n", "crilens", "--reset-then-reuse-values", "--set", values)
	return old
}

// ready asks the chart's pod what the kubelet's probe asks.
func (c cluster) ready() error {
	response, err := c.HTTP.Get("http://127.0.0.1:9465/ready")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	return nil
}

// inPod runs crilens in the chart's pod.
func (c cluster) inPod(args ...string) string {
	c.t.Helper()
	return c.Run(append([]string{"kubectl", "-n", "crilens", "exec", c.nextAgent(nil).Name, "--", "crilens"}, args...)...)
}

func (c cluster) observesWithoutHelm() {
	c.Run("kubectl", "apply", "-k", deployPath(c.t, "observe"))
	pod := c.waitAgent(nil)
	requireMentions(c.t, c.inPod("explain", c.Namespace+"/running", "-o", "json"), `"source": "observer"`)

	c.Run("kubectl", "label", "node", lab.NodeName, "eks.amazonaws.com/compute-type=fargate")
	c.WaitGone(pod)
	c.Run("kubectl", "delete", "-k", deployPath(c.t, "observe"))
	c.Run("kubectl", "label", "node", lab.NodeName, "eks.amazonaws.com/compute-type-")
}

func (c cluster) observesFromItsPod(collector *keyedCollector) {
	t, kubelet := c.t, c.PID(lab.Kubelet)
	c.page.run("helm install crilens deploy/chart -n crilens --create-namespace --set mode=observe")
	c.storeKey(collectorKey)
	c.waitAgent(c.set("minReadySeconds=0,config.budgets.RunPodSandbox=3s," + collector.values()))

	web := c.Pod("observed")
	hang := c.HangCNI(web, lab.CNIHang{Lock: true})
	c.Create(web)
	waitPodStuck(c.Node, web, "CNIHung")
	requireMentions(t, c.inPod("explain", web.Name, "-o", "json"), `"source": "observer"`, "is waiting for a file lock")
	requireMentions(t, c.inPod("doctor"), "they see processes, kernel stacks, locks and volumes")

	c.waitAgent(c.set("config.budgets.PullImage=5m"))
	waitPodStuck(c.Node, web, "CNIHung")
	hang.Lift()
	c.Delete(c.WaitRunning(web))
	c.WaitGone(web)
	collector.waitSpans(c.Node, web)
	if history := c.inPod("history", "-o", "json"); strings.Count(history, `"step": "RunPodSandbox"`) != 1 || !strings.Contains(history, `"outcome": "ok"`) {
		t.Errorf("the step that outlasted an upgrade is not one row with an end: %s", history)
	}
	c.waitAgent(c.set("config.budgets.PullImage=6m"))
	requireMentions(t, c.inPod("history"), web.Name, "cni-hung")

	stuck := c.Pod("stuck")
	hang = c.HangCNI(stuck, lab.CNIHang{})
	c.Create(stuck)
	waitPodStuck(c.Node, stuck, "CNIHung")
	c.Run("helm", "uninstall", "crilens", "-n", "crilens")
	c.waitNoAgent()
	requireNoConditions(t, c.Node, stuck)
	requireMentions(t, c.Run("cat", historyDir+"/history.jsonl"), web.Name)

	// This is what an observer leaves that could not reach the API server.
	c.Kubectl("patch", "pod", stuck.Name, "--subresource=status", "-p", `{"status":{"conditions":[{"type":"PodStuck","status":"True"}]}}`)
	c.Run("helm", "install", "crilens", deployPath(t, "chart"), "-n", "crilens", "--set", "mode=observe,uninstall=true,image="+chartImage+":v1")
	c.waitAgent(nil)
	c.Run("helm", "uninstall", "crilens", "-n", "crilens")
	c.waitNoAgent()
	requireNoConditions(t, c.Node, stuck)
	if left := c.Try("ls", "-d", "/run/crilens", "/run/crilens.state", historyDir).Stdout; left != "" || c.PID(lab.Kubelet) != kubelet {
		t.Errorf("the kubelet was restarted, or these are left: %s", left)
	}
	hang.Lift()
	c.WaitRunning(stuck)
}

// switchesModes takes the node's files from before crilens came.
func (c cluster) switchesModes(clean string) {
	t, old := c.t, c.nextAgent(nil)
	kubelet, noCallFailed := c.PID(lab.Kubelet), watchKubeletCalls(t, c.Node)
	c.page.run("config.enforce=null")
	observer := c.waitAgent(old)
	requireFiles(t, c.Node, clean)
	requireMentions(t, c.inPod("history"), "web-0", "cni-hung")
	c.RunPod("direct")
	requireMentions(t, c.inPod("explain", "direct", "-o", "json"), `"source": "observer"`)
	noCallFailed()
	if c.PID(lab.Kubelet) != kubelet {
		t.Error("leaving the kubelet's path restarted it")
	}
	c.page.run("mode=proxy")
	c.waitAgent(observer)
	c.Run("crilens", "reload")
}

func (c cluster) upgrades() {
	t := c.t
	pulling := c.NewImage("held")
	pulling.StallResolving()
	held := c.Create(c.Pod("held", lab.Image(pulling.Ref)))
	c.WaitStalled(pulling)

	// Nothing listens on the collector's port.
	relay := c.PID(lab.Crilens)
	c.waitAgent(c.set("image=" + chartImage + ":v2,minReadySeconds=0,config.tracing.endpoint=http://127.0.0.1:4318," +
		"config.metricsAddress=:9464,config.budgets.RunPodSandbox=5s,config.enforce.reportOnly=true,config.enforce.deadlines.RunPodSandbox=8s"))
	if c.PID(lab.Crilens) == relay || c.Run("tail", "-c3", lab.CrilensProgram) != "v2\n" {
		t.Error("the new image's binary is not the relay")
	}

	relay = c.PID(lab.Crilens)
	c.page.run("config.budgets.PullImage=5m")
	if e := c.Explain(held); e.Step != "PullImage" || e.BudgetSeconds != 300 || e.Source != "proxy" || c.PID(lab.Crilens) != relay {
		t.Errorf("a new budget replaced the relay, or the pull that was in flight shows as %+v", e)
	}
	pulling.Lift()
	requireUntouched(t, c.Node, c.WaitRunning(held))
	c.Delete(held)

	// This binary's relay refuses the endpoint, so the files have been replaced by then.
	files := nodeFiles(c.Node)
	bad := c.nextAgent(c.set("image=" + chartImage + ":v1,config.imageEndpoint=/var/run/crilens/proxy.sock,envFrom=null"))
	c.Eventually("the pod says why it is not ready", func() error {
		if log := c.Try("kubectl", "-n", "crilens", "logs", bad.Name).Stdout; !strings.Contains(log, "leads back to crilens") {
			return errors.New(log)
		}
		return nil
	})
	requireFiles(t, c.Node, files)
	if c.ready() == nil || c.PID(lab.Crilens) != relay {
		t.Error("after a bad upgrade the pod is ready, or the relay is another")
	}
	c.page.variables = "pod=" + bad.Name + "\n"
	requireMentions(t, c.page.run("helm rollback"), "not ready")
	c.waitAgent(bad)
}

func (c cluster) losesItsPod() {
	relay, pod := c.PID(lab.Crilens), c.nextAgent(nil)
	c.Run("kubectl", "label", "node", lab.NodeName, "crilens-")
	c.WaitGone(pod)
	c.RunPod("without-the-agent")
	if e := c.Explain(c.Pod("without-the-agent")); e.Source != "proxy" || !slices.ContainsFunc(e.Timeline, func(s lab.Step) bool { return s.Step == "RunPodSandbox" }) {
		c.t.Errorf("a pod's calls did not come through crilens: %+v", e)
	}
	c.Run("kubectl", "label", "node", lab.NodeName, "crilens=enabled")
	c.waitAgent(pod)
	if c.PID(lab.Crilens) != relay {
		c.t.Error("the pod's going or coming replaced the relay")
	}

	frozen := c.Freeze(lab.APIServer)
	c.Throughout(3*time.Second, "the pod is ready without the API server", c.ready)
	frozen.Lift()
}

func (c cluster) watchesAHungPlugin() {
	t := c.t
	prometheus := startPrometheus(t, c.Node)
	waitCondition(t, c.Node, corev1.ConditionFalse, "RuntimeNotStalled")
	// A rate needs a series to rise after its first scrape.
	for _, name := range []string{"first", "second"} {
		c.Delete(c.RunPod(name))
	}

	web := c.Pod("web-0")
	own := c.HangCNI(web, lab.CNIHang{})
	c.Create(web)
	c.WaitPodEvent(web, "StepOverBudget", "RunPodSandbox")
	requireMentions(t, c.page.run("crilens explain"), "1 pod stuck", "cni-hung: CNI plugin "+lab.CNIPlugin)
	c.Throughout(12*time.Second, "one pod's trouble leaves the condition alone", conditionIs(t, c.Node, corev1.ConditionFalse, "RuntimeNotStalled"))

	all := c.HangCNI(nil, lab.CNIHang{})
	stuck := []*corev1.Pod{web, c.Create(c.Pod("web-1")), c.Create(c.Pod("web-2"))}
	waitCondition(t, c.Node, corev1.ConditionTrue, "CNIHung")
	requireMentions(t, c.page.run("kubectl get nodes"), "CNIHung")
	c.RunPod("no-plugin", func(pod *corev1.Pod) { pod.Spec.HostNetwork = true })
	c.Throughout(5*time.Second, "a pod that needs no plugin does not clear it", conditionIs(t, c.Node, corev1.ConditionTrue, "CNIHung"))

	prometheus.waitSeries(`ALERTS{alertname="CrilensPodsStuck", alertstate="firing", cause="cni-hung", node="` + lab.NodeName + `"}`)
	prometheus.requireDashboardData()
	prometheus.requireExemplar(c.Get(c.Pod("no-plugin")))

	own.Lift()
	all.Lift()
	for _, pod := range stuck {
		c.WaitRunning(pod)
	}
	waitCondition(t, c.Node, corev1.ConditionFalse, "RuntimeNotStalled")
	prometheus.waitSeries(`absent(ALERTS{alertstate="firing"})`)
}

func (c cluster) bypassesThroughItsPod() {
	pod := c.nextAgent(nil)
	if doctor := c.Try("kubectl", "-n", "crilens", "exec", pod.Name, "--", "crilens", "doctor"); strings.Count(doctor.Stdout, "FAIL") != 1 {
		c.t.Errorf("the collector alone should fail: %+v", doctor)
	}
	c.inPod("bypass", "on")
	if c.ready() == nil {
		c.t.Error("the pod is ready though the kubelet goes direct")
	}
	// With no service to ask, the pod's own rights must do for a snapshot.
	c.Run("systemctl", "stop", "crilens")
	web := c.Pod("unseen")
	hang := c.HangCNI(web, lab.CNIHang{})
	c.Create(web)
	hang.WaitHit()
	c.Eventually("a snapshot names the cause, once the budget has passed", func() error {
		if text := c.inPod("explain", web.Name); !strings.Contains(text, "cni-hung") || !strings.Contains(text, "snapshot") {
			return errors.New(text)
		}
		return nil
	})
	hang.Lift()
	c.WaitRunning(web)

	c.inPod("bypass", "off")
	c.Delete(pod)
	c.waitAgent(pod)
	waitCondition(c.t, c.Node, corev1.ConditionFalse, "RuntimeNotStalled")
}

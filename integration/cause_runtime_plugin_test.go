package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/plugin"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// waitPluginBlamed waits for a cause in a step, whose summary and evidence have all the parts between them.
func waitPluginBlamed(t *testing.T, n *lab.Node, pod *corev1.Pod, code, step string, parts ...string) lab.Explanation {
	t.Helper()
	got := n.WaitExplain(pod, fmt.Sprintf("%s in %s, with %q", code, step, parts), func(e lab.Explanation) bool {
		text := fmt.Sprint(e.Cause.Summary, e.Cause.Evidence)
		return e.Cause.Code == code && e.Step == step && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
	})
	t.Logf("%s: %+v", pod.Name, got.Cause)
	return got
}

func TestHungSnapshotterAndNRIPluginAreNamed(t *testing.T) {
	t.Parallel()
	const snapshotter = "snapshotter " + lab.SnapshotterName
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, ProxySnapshotter: true, NRI: true, ParallelPulls: true})
	proxied := n.Source() == "proxy"
	blamed := func(pod *corev1.Pod, code, step string, parts ...string) (got lab.Explanation) {
		t.Helper()
		for _, view := range slices.Backward(n.Views()) {
			got = waitPluginBlamed(t, view, pod, code, step, parts...)
		}
		return got
	}
	policy := n.StartNRIPlugins()
	leaving := n.RunPod("leaving")
	ledger := n.StalledImage("ledger")
	bystander := n.Create(n.Pod("bystander", lab.Image(ledger.Ref)))
	n.WaitStalled(ledger)
	checkBystander := func() {
		t.Helper()
		for _, view := range n.Views() {
			if got := view.Explain(bystander); got.Cause.Code != "pull-slow" && got.Cause.Code != "pull-stalled" {
				t.Errorf("the pod that waits for the registry: %+v", got)
			}
		}
	}

	// One pod gets its sandbox and is held before its pull unpacks, and one before its container is made.
	image := n.NewImage("shop", registry.RandomLayer(1024))
	image.StallResolving()
	pulling := n.Create(n.Pod("pulling", lab.Image(image.Ref)))
	n.WaitStalled(image)
	gate := n.NewGate()
	creating := n.Create(n.Pod("creating", lab.InitContainer("first", gate.Command()...), gate.Mount))
	n.WaitContainer(creating, "first")
	hang := n.HangPlugin(plugin.Snapshotter, "Prepare", true)
	image.Lift()
	gate.Open()
	sandbox := n.Create(n.Pod("sandbox"))
	if proxied {
		n.WaitPodEvent(pulling, "StepOverBudget", snapshotter+" has not answered Prepare")
		n.WaitNodeEvent("NodeStalled", "3 pods", snapshotter)
	}
	got := blamed(pulling, "snapshotter-hung", "PullImage", snapshotter+" has not answered Prepare", "copy-snapshotter", hang.Path)
	if out := n.Run("sh", "-c", got.Cause.Command); !strings.Contains(out, "iptables") {
		t.Errorf("%s prints %s", got.Cause.Command, out)
	}
	blamed(creating, "snapshotter-hung", "CreateContainer", snapshotter+" has not answered Prepare")
	blamed(sandbox, "snapshotter-hung", "RunPodSandbox", snapshotter+" has not answered Prepare")
	checkBystander()
	hang.Lift()
	for _, pod := range []*corev1.Pod{pulling, creating, sandbox} {
		n.WaitRunning(pod)
	}

	// NRI's lock has the others wait behind the first.
	hang = n.HangPlugin(plugin.PodNRIPlugin, "CreateContainer", false)
	first := n.Create(n.Pod("first"))
	blamed(first, "nri-plugin-hung", "CreateContainer", "NRI plugin cpu-policy has not answered CreateContainer", policy.Name)
	second := n.Create(n.Pod("second"))
	n.Delete(leaving)
	blamed(second, "nri-plugin-hung", "RunPodSandbox", "cpu-policy", "waits behind")
	blamed(leaving, "nri-plugin-hung", "StopContainer", "cpu-policy", "waits behind")
	checkBystander()
	if proxied {
		n.WaitNodeEvent("NodeStalled", "3 pods", "NRI plugin cpu-policy")
		checkNoSecretsOfTheNode(t, n.AllEvents())
	}
	hang.Lift()
	n.WaitRunning(second)
	n.WaitGone(leaving)

	for _, stop := range []struct {
		pod            *corev1.Pod
		program, title string
	}{{first, plugin.LaunchedNRIPlugin, "launched"}, {creating, plugin.HostNRIPlugin, "auditor"}} {
		hang = n.HangPlugin(stop.program, "StopPodSandbox", false)
		n.Delete(stop.pod)
		blamed(stop.pod, "nri-plugin-hung", "StopPodSandbox", "NRI plugin "+stop.title+" has not answered StopPodSandbox")
		hang.Lift()
		n.WaitGone(stop.pod)
	}

	// Only containerd's garbage collector calls Remove, with a lock that later removals and creations need.
	hang = n.HangPlugin(plugin.Snapshotter, "Remove", false)
	n.Delete(second)
	n.WaitGone(second)
	hang.WaitHit() // the slower its collections have been, the later containerd begins the next
	n.Delete(sandbox)
	n.WaitGone(sandbox)
	blamed(n.Create(n.Pod("late")), "snapshotter-hung", "RunPodSandbox", snapshotter+" has not answered Remove", "waits behind")
	if proxied {
		// The kubelet removes one container at a time, so the removal that hangs may be that of an earlier pod.
		n.Eventually("a removal waits for the snapshotter", func() error {
			pods := n.Status().Pods
			return check(slices.ContainsFunc(pods, func(p lab.PodReport) bool {
				return p.Step == "RemoveContainer" && p.Cause.Code == "snapshotter-hung" && strings.Contains(p.Cause.Summary, snapshotter+" has not answered Remove")
			}), "the pods are %+v", pods)
		})
	}
	checkBystander()
}

func TestHungSnapshotterIsNamedWithoutStacks(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{
		Containerd: lab.Containerd16, ProxySnapshotter: true,
		Config: lab.ShortBudgets + "probes: {goroutines: false}\nenforce: {pullStall: 3s, deadlines: {PullImage: 15s}}\n",
	})
	image := n.NewImage("shop", registry.RandomLayer(1024))
	image.StallResolving()
	pulling := n.Create(n.Pod("pulling", lab.Image(image.Ref)))
	n.WaitStalled(image)
	queued := n.Create(n.Pod("queued", lab.Image(n.NewImage("web", registry.RandomLayer(1024)).Ref)))
	n.WaitCause(queued, "pull-queued")
	n.HangPlugin(plugin.Snapshotter, "Prepare", false)
	image.Lift()

	waitPluginBlamed(t, n, queued, "snapshotter-hung", "PullQueue", "is queued behind another pull", lab.SnapshotterName)
	if cut := n.WaitPodEvent(pulling, "Failed", "crilens cut PullImage at its deadline", "snapshotter-hung"); strings.Contains(cut.Message, "the registry") {
		t.Errorf("the cut says: %s", cut.Message)
	}
}

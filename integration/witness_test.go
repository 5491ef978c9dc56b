package integration

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// The tests and checks here are of causes that are easy to claim without a witness, or to keep after it has gone.

// An observer sees no call, so it must tell from other things whether a hook has returned, and whose pull is under way.
func TestObserverBlamesOnlyWhatItWitnesses(t *testing.T) {
	t.Parallel()
	node := lab.Start(t, lab.Options{Mode: config.Observe, Config: "budgets: {PostStartHook: 15s, PullImage: 5s, PullQueue: 5s}"})
	t.Run("preStop returns", func(t *testing.T) {
		t.Parallel()
		preStopHooksReturn(t, node.For(t))
	})
	// These take turns, as the kubelet pulls one image at a time.
	t.Run("pulls", func(t *testing.T) {
		t.Parallel()
		t.Run("postStart returns", func(t *testing.T) { postStartReturnsBeforeAStalledPull(t, node.For(t)) })
		t.Run("older pod queues", func(t *testing.T) { olderPodQueuesBehindAPull(t, node.For(t)) })
	})
}

// Each container uses all its grace period, which is also the budget of its hook.
func preStopHooksReturn(t *testing.T, n *lab.Node) {
	const grace = 20
	open := n.NewGate()
	open.Open()
	want := map[*corev1.Pod]string{}
	for name, hook := range map[string]*corev1.LifecycleHandler{"true": lab.Exec("true"), "sleep": lab.Exec("sleep", "5"), "http": open.HTTP()} {
		for code, script := range map[string]string{"draining": "trap 'sleep 9999' TERM; sleep 9999 & wait", "sigterm-ignored": "exec sleep 9999"} {
			want[n.RunPod(name+"-"+code, lab.PreStop(hook), lab.Script(script), lab.Grace(grace))] = code
		}
	}
	for pod := range want {
		n.Delete(pod)
	}
	n.Within(grace*time.Second, "each pod's cause is in its container", func() error {
		status := n.Status("--all")
		var wrong []error
		for pod, code := range want {
			if report, _ := status.Find(pod); report.Cause.Code != code || report.Step != "StopContainer" {
				wrong = append(wrong, fmt.Errorf("%s is in %s, with %q: %s", pod.Name, report.Step, report.Cause.Code, report.Cause.Summary))
			}
		}
		return errors.Join(wrong...)
	})
	for pod, code := range want {
		n.Record(pod, code)
	}
	for pod := range want {
		n.WaitGone(pod)
	}
	n.Throughout(2*time.Second, "no pod has a warning", func() error {
		for pod := range want {
			if warnings := n.PodEvents(pod).FromCrilens().Warnings(); len(warnings) > 0 {
				return errors.New(warnings.String())
			}
		}
		return nil
	})
}

// hookThenPull gives the first container a postStart hook that returns at once, and the second the image.
func hookThenPull(image *registry.Image) lab.PodOption {
	return func(pod *corev1.Pod) {
		lab.PostStart(lab.Exec("true"))(pod)
		lab.AddContainer("exporter")(pod)
		pod.Spec.Containers[1].Image = image.Ref
	}
}

func waitPullAfterTheHook(n *lab.Node, pod *corev1.Pod, image *registry.Image) {
	ownWait{pod, "PullImage", "exporter", "pull-stalled", []string{image.Ref}}.waitExplained(n)
}

func postStartReturnsBeforeAStalledPull(t *testing.T, n *lab.Node) {
	image := n.StalledImage("exporter")
	pod := n.Create(n.Pod("web", hookThenPull(image)))
	waitPullAfterTheHook(n, pod, image)
	waitPodStuck(n, pod, "PullStalled")
	if blamed := n.PodEvents(pod).Mentioning("hook-hung"); len(blamed) > 0 {
		t.Errorf("the hook has returned, yet:\n%s", blamed)
	}
	image.Lift()
	n.WaitRunning(pod)
}

// Nothing in containerd names a pull that has no manifest yet, and the pod that has waited longest is not the one that pulls.
func olderPodQueuesBehindAPull(t *testing.T, n *lab.Node) {
	gate, silent := n.NewGate(), n.NewImage("silent", registry.RandomLayer(1024))
	silent.StallResolving()
	older := n.Create(n.Pod("older", lab.Image(n.NewImage("app", registry.RandomLayer(1024)).Ref), lab.InitContainer("schema", gate.Command()...), gate.Mount))
	n.WaitContainer(older, "schema")
	culprit := n.Create(n.Pod("culprit", lab.Image(silent.Ref)))
	n.WaitStalled(silent)
	gate.Open()

	wrong := map[*corev1.Pod][]string{older: {"pull-stalled", "pull-slow"}, culprit: {"pull-queued"}}
	n.Eventually("the culprit's pull is stalled, and the older pod is queued", func() error {
		status := n.Status("--all")
		for pod, codes := range wrong {
			if report, _ := status.Find(pod); slices.Contains(codes, report.Cause.Code) {
				t.Fatalf("%s has %s: %s", pod.Name, report.Cause.Code, report.Cause.Summary)
			}
		}
		ahead, _ := status.Find(culprit)
		behind, _ := status.Find(older)
		if ahead.Cause.Code != "pull-stalled" || behind.Cause.Code != "pull-queued" {
			return fmt.Errorf("they have %+v and %+v", ahead.Cause, behind.Cause)
		}
		return nil
	})
	n.WaitPodEvent(older, "StepOverBudget", "pod culprit", "(pull-queued)")
	n.Record(older, "pull-queued")
	for pod, codes := range wrong {
		for _, code := range codes {
			if events := n.PodEvents(pod).Mentioning("(" + code + ")"); len(events) > 0 {
				t.Errorf("the wrong way round:\n%s", events)
			}
		}
	}
	silent.Lift()
	n.WaitRunning(culprit)
	n.WaitRunning(older)
}

// The node is the test's own, as a download anywhere on it puts off pullStall.
func TestPullThatIsCutAgainAndAgainStaysStalled(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: pullEnforcing})
	image := n.NewImage("app", registry.RandomLayer(16*mebibyte))
	image.StallAfter(2 * mebibyte)
	pod := n.Create(n.Pod("web", lab.Image(image.Ref), lab.Label("cut", "stalled")))
	const cuts = 3
	for cut := 1; cut <= cuts; cut++ {
		// Only an attempt that has added to the layer is cut.
		image.StallAfter(int64(cut) * 2 * mebibyte)
		n.WaitMetric(float64(cut), "crilens_calls_cut_total", "step=PullImage")
		n.Eventually("the cut has ended the request", func() error {
			if image.Stalled() {
				return errors.New("the registry still holds it")
			}
			return nil
		})
	}
	n.WaitStalled(image)
	// A first attempt would be called stalled only after 30 s.
	n.Throughout(10*time.Second, "the retry is stalled", func() error {
		if e := n.Explain(pod); e.Cause.Code != "pull-stalled" {
			return fmt.Errorf("attempt %d has %s: %s", e.Attempts, e.Cause.Code, e.Cause.Summary)
		}
		return nil
	})
	image.Lift()
	n.WaitRunning(pod)
	waitSlowStep(t, n, pod, "pull-stalled", hasEnded)
	requireOneSlowStep(t, n, pod, "PullImage")
}

// requireOneSlowStep requires that the history has the pod's step once, and so counts its time once.
func requireOneSlowStep(t *testing.T, n *lab.Node, pod *corev1.Pod, step string) {
	t.Helper()
	rows := slices.DeleteFunc(slowStepsOf(t, n, pod), func(s slowStep) bool { return s.Step != step })
	if age := time.Since(pod.CreationTimestamp.Time); len(rows) != 1 || rows[0].Seconds > age.Seconds() {
		t.Errorf("want one %s of at most %s in the history, got %+v", step, age, rows)
	}
}

// reserveSandboxName leaves a dead sandbox under the pod's name, which the kubelet does not see for lack of labels.
func reserveSandboxName(t *testing.T, n *lab.Node, pod *corev1.Pod) (id string) {
	t.Helper()
	sandbox, err := n.CRI.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Namespace: pod.Namespace, Name: pod.Name, Uid: string(pod.UID)},
		Linux:    &runtimeapi.LinuxPodSandboxConfig{},
	}})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := n.CRI.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.PodSandboxId}); err != nil {
		t.Fatal(err)
	}
	return sandbox.PodSandboxId
}

// freeReservedName follows the advice for a pod whose name a dead sandbox holds.
func freeReservedName(t *testing.T, n *lab.Node, pod *corev1.Pod, holder string) {
	t.Helper()
	command := n.WaitCause(pod, "name-reserved").Cause.Command
	id, removes := strings.CutPrefix(command, "crictl rmp ")
	if !removes || id == "" || !strings.HasPrefix(holder, id) {
		t.Fatalf("the command is %q, want crictl rmp %s", command, holder)
	}
	if said := n.PodEvents(pod).Mentioning("still at work"); len(said) > 0 {
		t.Errorf("nobody works on that sandbox, yet:\n%s", said)
	}
	// The lab has no crictl. This is the call that it makes.
	if _, err := n.CRI.RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id}); err != nil {
		t.Fatal(err)
	}
	n.WaitRunning(pod)
}

// initLosesAChild is kubernetes#116676. Under cgroup v1 the container outlives its child and exits with 0, but the
// kubelet takes it for failed, and leaves the pod Pending.
func initLosesAChild(pod *corev1.Pod) {
	lab.RestartPolicy(corev1.RestartPolicyNever)(pod)
	lab.InitContainer("schema", "sh", "-c", "sleep 1; ("+fillsMemory+"); sleep 1")(pod)
	pod.Spec.InitContainers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("48Mi")}
}

// waitsWithoutAWitness creates a pod whose name is legal, but too long for its log directory. Only the kubelet's log says so.
func waitsWithoutAWitness(n *lab.Node) *corev1.Pod {
	pod := n.Create(n.Pod(strings.Repeat("a", 251)))
	return n.WaitPod(pod, "known to the kubelet", func(pod *corev1.Pod) bool { return pod.Status.StartTime != nil })
}

// requireKubeletNoLongerBlamed takes a pod that had kubelet-stalled, and still waits although the kubelet has gone on.
func requireKubeletNoLongerBlamed(t *testing.T, n *lab.Node, pod *corev1.Pod) {
	t.Helper()
	n.WaitPod(pod, "stuck for another reason than the kubelet", func(pod *corev1.Pod) bool {
		return podStuck(pod).Reason != "" && podStuck(pod).Reason != "KubeletStalled"
	})
	n.Delete(pod)
	n.WaitGone(pod)
	n.Eventually("the history has the wait's end, without kubelet-stalled", func() error {
		steps := slowStepsOf(t, n, pod)
		if len(steps) == 0 || slices.ContainsFunc(steps, func(s slowStep) bool { return !hasEnded(s) || s.Cause.Code == "kubelet-stalled" }) {
			return fmt.Errorf("it has %+v", steps)
		}
		return nil
	})
}

// createAndWatchRetries takes a pod whose RunPodSandbox fails after CNI, and requires a cause as each retry begins. An
// attempt lasts only a moment, so the CNI plugin holds it while crilens is asked.
func createAndWatchRetries(t *testing.T, n *lab.Node, pod *corev1.Pod) {
	t.Helper()
	held := n.HangCNI(pod, lab.CNIHang{Once: true})
	n.Create(pod)
	held.WaitHit()
	var logged int
	for attempt := 2; attempt <= 4; attempt++ {
		next := n.HangCNI(pod, lab.CNIHang{Once: true})
		held.Lift()
		if attempt == 2 {
			n.WaitCause(pod, "step-failed")
			logged = len(n.Log(lab.Crilens))
		}
		held = next
		held.WaitHit()
		// On a slow machine the plugin has been held for long enough to be the cause.
		if e := n.Explain(pod); !slices.Contains([]string{"step-failed", "retry-loop", "cni-hung"}, e.Cause.Code) {
			t.Errorf("attempt %d has %q: %s%s", attempt, e.Cause.Code, e.Cause.Summary, e.Doing)
		}
	}
	held.Lift()
	for line := range strings.Lines(n.Log(lab.Crilens)[logged:]) {
		if strings.Contains(line, "uid="+string(pod.UID)) && strings.Contains(line, "cause=unknown") {
			t.Errorf("after step-failed came %s", line)
		}
	}
}

package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

// podStuck is zero if the pod has no such condition.
func podStuck(pod *corev1.Pod) corev1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == "PodStuck" {
			return condition
		}
	}
	return corev1.PodCondition{}
}

// waitPodStuck takes an empty reason for a condition that is absent.
func waitPodStuck(n *lab.Node, pod *corev1.Pod, reason string) corev1.PodCondition {
	return podStuck(n.WaitPod(pod, fmt.Sprintf("PodStuck for the reason %q", reason), func(p *corev1.Pod) bool { return podStuck(p).Reason == reason }))
}

func TestPodConditionFollowsTheWarning(t *testing.T) {
	t.Parallel()
	n := lab.Shared(t)
	start := n.NewGate()
	pod := n.Create(n.Pod("web", lab.PostStart(lab.Exec(start.Command()...)), start.Mount))
	leaving := n.Pod("leaving")
	leaving.Finalizers = []string{"example.com/backup"}
	n.Delete(n.WaitRunning(n.Create(leaving)))

	n.Kubectl("-n", n.Namespace, "wait", "--for=condition=PodStuck", "--timeout=90s", "pod/web", "pod/leaving")
	if got, event := waitPodStuck(n, pod, "HookHung"), n.WaitPodEvent(pod, "StepOverBudget", "hook-hung"); got.Message != event.Message {
		t.Errorf("the condition says %q, and the event %q", got.Message, event.Message)
	}
	waitPodStuck(n, leaving, "Finalizer")
	n.Kubectl("-n", n.Namespace, "patch", "pod/leaving", "--type=merge", `--patch={"metadata":{"finalizers":null}}`)
	start.Open()
	n.Kubectl("-n", n.Namespace, "wait", "--for=condition=Ready", "--timeout=90s", "pod/web")
	waitPodStuck(n, pod, "")
}

func TestObserveMode(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Mode: config.Observe, Config: lab.ShortBudgets, Jaeger: true, ParallelPulls: true})
	healthy := n.RunPod("healthy")
	gate, image := n.NewGate(), n.StalledImage("big")
	hook := n.Create(n.Pod("hook", lab.PostStart(gate.HTTP())))
	pull := n.Create(n.Pod("pull", lab.Image(image.Ref)))
	network := n.Pod("network")
	hang := n.HangCNI(network, lab.CNIHang{Lock: true})
	n.Create(network)

	marked := map[*corev1.Pod]corev1.PodCondition{}
	for _, stuck := range []struct {
		pod                 *corev1.Pod
		step, cause, reason string
	}{{hook, "PostStartHook", "hook-hung", "HookHung"}, {network, "RunPodSandbox", "cni-hung", "CNIHung"}, {pull, "PullImage", "pull-stalled", "PullStalled"}} {
		// The event comes with nobody asking.
		n.WaitPodEvent(stuck.pod, "StepOverBudget", stuck.step, stuck.cause)
		marked[stuck.pod] = waitPodStuck(n, stuck.pod, stuck.reason)
		n.WaitMetric(1, "crilens_stuck_pods", "step="+stuck.step, "cause="+stuck.cause)
		if e := n.WaitCause(stuck.pod, stuck.cause); e.Source != "observer" || e.Step != stuck.step {
			t.Errorf("%s: %+v", stuck.pod.Name, e)
		}
	}
	if e := n.Explain(pull); e.Progress.Done == 0 || e.Progress.Total != shownSize(n, image) {
		t.Errorf("the pull has come to %+v", e.Progress)
	}
	for _, span := range n.WaitSpans(network, "RunPodSandbox over budget") {
		if span.Attributes["crilens.inferred"] != "true" {
			t.Errorf("a span is not marked as inferred: %+v", span)
		}
	}
	if text := n.Metrics().Text; strings.Contains(text, "crilens_kubelet_connected") {
		t.Error("the metric for a kubelet that bypasses the proxy is there, and would raise an alert")
	}

	// Neither a reload nor a crash rewrites a condition, and one whose pod moved on meanwhile is removed.
	requireMentions(t, n.Run("crilens", "reload"), "Reloaded")
	n.WaitCause(hook, "hook-hung")
	n.Kill(lab.Crilens)
	hang.Lift()
	n.WaitRunning(network)
	if podStuck(n.Get(network)).Reason != "CNIHung" {
		t.Error("the kubelet did not keep the condition")
	}
	n.Start(lab.Crilens)
	waitPodStuck(n, network, "")
	n.Throughout(5*time.Second, "the other conditions stay", func() error {
		for _, pod := range []*corev1.Pod{hook, pull} {
			if now := podStuck(n.Get(pod)); now != marked[pod] {
				return fmt.Errorf("%s had %+v, and has %+v", pod.Name, marked[pod], now)
			}
		}
		return nil
	})
	gate.Open()
	n.WaitPodEvent(hook, "StepFinished", "PostStartHook")
	waitPodStuck(n, hook, "")

	n.WriteConfig(lab.ShortBudgets + "enforce: {cancelOnDelete: true}")
	if refused := n.Try("crilens", "reload"); refused.Status == 0 || !strings.Contains(refused.Stderr, "can cut no call") {
		t.Errorf("a deadline was accepted: %+v", refused)
	}
	if events := append(n.PodEvents(healthy), n.NodeEvents().Reason("ProxyBypassed")...).FromCrilens(); len(events) > 0 {
		t.Errorf("false alarms:\n%s", events)
	}
	n.Stop(lab.Crilens)
	if left := podStuck(n.Get(pull)); left.Type != "" || stalledCondition(t, n).Type != "" {
		t.Errorf("conditions outlast crilens: %+v, %+v", left, stalledCondition(t, n))
	}
}

func TestSwitchingModesLosesNoCall(t *testing.T) {
	t.Parallel()
	n := lab.StartSystemd(t, lab.Options{Config: lab.ShortBudgets})
	before, running, kubelet := nodeFiles(n), n.RunPod("running"), n.PID(lab.Kubelet)
	requireSource := func(want string) {
		t.Helper()
		n.WaitExplain(running, "the answer comes from the "+want, func(e lab.Explanation) bool { return e.Source == want })
		n.Run("crilens", "doctor")
	}

	requireHistory := plantHistory(t, n)
	n.Run("crilens", "install", "--mode", "observe")
	observing := nodeFiles(n)
	n.Run("crilens", "install") // keeps the mode
	requireSource("observer")
	requireFiles(t, n, observing)
	if refused := n.Try("crilens", "bypass", "on"); refused.Status == 0 || n.PID(lab.Kubelet) != kubelet {
		t.Errorf("the kubelet was restarted, or there is something to bypass: %+v", refused)
	}

	n.Run("crilens", "install", "--mode", "proxy")
	requireSource("proxy")
	gate := n.NewGate()
	hooked := n.Create(n.Pod("hooked", lab.PostStart(lab.Exec(gate.Command()...)), gate.Mount))
	n.WaitMetric(1, "crilens_calls_in_flight", "method=ExecSync")
	kubelet = n.PID(lab.Kubelet)
	noCallFailed, stopCalling := watchKubeletCalls(t, n), callThroughLink(t, n)
	defer stopCalling()

	// The relay stays for as long as it has a call.
	if refused := n.Try("crilens", "install", "--mode", "observe", "--timeout", "5s"); refused.Status == 0 || !strings.Contains(refused.Stderr, "ExecSync") {
		t.Errorf("the proxy was removed under a call: %+v", refused)
	}
	gate.Open()
	n.WaitRunning(hooked)
	n.Run("crilens", "install", "--mode", "observe")
	requireSource("observer")
	requireFiles(t, n, observing)
	n.RunPod("direct")
	requireHistory(true)

	n.Run("crilens", "uninstall")
	requireHistory(false)
	requireFiles(t, n, before)
	n.RunPod("after")
	stopCalling()
	noCallFailed()
	if left := serviceProcesses(n); left != nil || n.PID(lab.Kubelet) != kubelet {
		t.Errorf("the kubelet was restarted, or these are left: %s", left)
	}
	requireUntouched(t, n, running)
	requireUntouched(t, n, hooked)
}

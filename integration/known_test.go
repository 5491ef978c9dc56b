package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// requireSays fails unless the summary of the pod's cause has all the parts.
func requireSays(t *testing.T, e lab.Explanation, parts ...string) {
	t.Helper()
	requireMentions(t, e.Cause.Summary, parts...)
}

func requireNoWarning(t *testing.T, n *lab.Node, pods ...*corev1.Pod) {
	t.Helper()
	for _, pod := range pods {
		if warnings := n.PodEvents(pod).FromCrilens().Warnings(); len(warnings) > 0 {
			t.Errorf("%s has:\n%s", pod.Name, warnings)
		}
	}
}

func TestWhatIsKnownIsTold(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{ParallelPulls: true, Config: `
overrides: [{match: {labels: {cut: "yes"}}, budgets: {PostStartHook: 2s}, enforce: {deadlines: {PostStartHook: 3s}}}]`})
	drains := n.Create(n.Pod("drains", lab.Script("trap 'sleep 100' TERM; sleep 9999 & wait"), lab.Grace(15)))
	deaf := n.Create(n.Pod("deaf", lab.Script("exec sleep 9999"), lab.Grace(3600)))
	sleeps := n.Create(n.Pod("sleeps", lab.PreStop(&corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 20}}), lab.Grace(60)))
	frozen := n.Create(n.Pod("frozen", lab.Script("exec sleep 9999")))
	debugged := n.Create(n.Pod("debugged"))
	cut := n.Create(n.Pod("cut", lab.Label("cut", "yes"), lab.PostStart(lab.Exec("sleep", "9999"))))
	hook := n.Create(n.Pod("hook", lab.PostStart(lab.Exec("false"))))
	crashes := n.Create(n.Pod("crashes", lab.Script("sleep 2; exit 3"), lab.PostStart(lab.Exec("sleep", "9999"))))
	missing := n.Create(n.Pod("missing", lab.Image(registry.Host+"/no-such-image:v1")))
	for _, pod := range []*corev1.Pod{drains, deaf, sleeps, frozen, debugged} {
		n.WaitRunning(pod)
	}
	freeze := n.FreezeCgroup(frozen)
	for _, pod := range []*corev1.Pod{drains, deaf, sleeps, frozen} {
		n.Delete(pod)
	}
	tools := n.StalledImage("tools")
	n.Debug(debugged, "debugger", tools.Ref)

	requireSays(t, n.WaitCause(drains, "draining"), "handles SIGTERM", "is left")
	// The step is known from the deletion at once, and the hook only when an inspection has found its witness.
	witnessed := func(e lab.Explanation) bool {
		return e.Step == "PreStopHook" && (strings.Contains(e.Doing, "a sleep of 20s") || e.Cause.Code != "" && e.Cause.Code != "unknown")
	}
	if e := n.WaitExplain(sleeps, "its hook", witnessed); e.Cause.Code != "" {
		t.Errorf("a declared sleep shows as %+v", e.PodReport)
	}
	if e := n.WaitExplain(debugged, "a download", func(e lab.Explanation) bool { return e.Progress.Done > 0 }); e.State != "running" || e.Container != "debugger" {
		t.Errorf("a pod that is being debugged shows as %+v", e.PodReport)
	}

	network := n.Pod("network")
	failure := n.FailCNI(network, "pool exhausted")
	n.Create(network)
	failure.WaitHit()
	failure.Lift()
	requireSays(t, n.WaitCause(network, "step-failed"), "RunPodSandbox failed", "pool exhausted")

	requireSays(t, n.WaitCause(missing, "pull-failed"), "no-such-image", "not found")
	requireSays(t, n.WaitCause(cut, "cut-by-deadline"), "crilens cut PostStartHook at its deadline of 3s")
	requireSays(t, n.WaitCause(hook, "hook-failed"), "postStart hook of container app", "exited with 1")
	requireSays(t, n.WaitCause(crashes, "crash-loop"), "exit code 3")
	n.WaitPodEvent(deaf, "StepProgress", "does not handle SIGTERM", "ends in 59m")

	n.WaitPodEvent(frozen, "StepOverBudget", "cgroup-frozen")
	freeze.Lift()
	n.WaitGone(frozen)
	requireSays(t, n.WaitExplain(frozen, "its end", func(e lab.Explanation) bool { return e.State == "gone" && e.Cause.Code == "cgroup-frozen" }), "was killed")
	n.WaitGone(drains)
	requireSays(t, n.WaitExplain(drains, "its end", func(e lab.Explanation) bool { return e.State == "gone" }), "handled SIGTERM, but ran out of time")
	if events := n.PodEvents(drains).FromCrilens(); len(events) > 0 {
		t.Errorf("draining raises no event, yet:\n%s", events)
	}
	requireNoWarning(t, n, deaf, sleeps, debugged, hook, crashes, missing, network)
}

func TestRecoveryRaisesNoWarning(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Kubelet: "runtimeRequestTimeout: 12s", Diskless: true})
	shim := n.Create(n.Pod("shim", lab.Grace(1)))
	hooked := n.RunPod("hooked", lab.PreStop(lab.Exec("sleep", "12")), lab.Grace(60))
	n.WaitRunning(shim)

	n.Delete(hooked)
	pidOf(n, "sleep", "12")
	n.Stop(lab.Runtime)
	time.Sleep(2 * time.Second)
	n.Start(lab.Runtime)

	n.Eventually("the kubelet has found the runtime again", func() error { return nothingWrong(n) })
	stopped := n.StopShim(shim)
	n.Delete(shim)
	n.WaitPodEvent(shim, "StepOverBudget", "shim-unresponsive")
	n.WaitExplain(shim, "a retry", func(e lab.Explanation) bool { return e.Attempts > 1 || e.Step == "StopPodSandbox" })
	stopped.Lift()
	n.WaitGone(shim)
	n.WaitPodEvent(shim, "StepFinished")
	for _, warning := range n.PodEvents(shim).FromCrilens().Warnings() {
		if !strings.Contains(warning.Message, "shim-unresponsive") {
			t.Errorf("the pod that recovers has: %s", warning.Message)
		}
	}
	n.WaitGone(hooked)
	requireNoWarning(t, n, hooked)
}

func nothingWrong(n *lab.Node) error {
	if causes := n.Status().NodeCauses; len(causes) > 0 {
		return fmt.Errorf("status shows %+v", causes)
	}
	return nil
}

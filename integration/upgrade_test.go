package integration

import (
	"fmt"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/crilens/crilens/integration/internal/lab"
)

// This build must read what a release leaves on a node: the config file, the record of the install and the sockets that
// its relay hands over. From 42ae32c on, there are also the history and the old relay's feed, for as long as it has calls.
func TestUpgradeFromTheReleaseLosesNoCall(t *testing.T) {
	t.Parallel()
	for release, recent := range map[string]bool{"55e7bdd": false, "42ae32c": true} {
		t.Run(release, func(t *testing.T) {
			t.Parallel()
			upgradeFrom(t, filepath.Join(lab.Tool(t, "crilens-"+release), "crilens"), recent)
		})
	}
}

func upgradeFrom(t *testing.T, released string, recent bool) {
	n := lab.StartSystemd(t, lab.Options{Config: "budgets: {PostStartHook: 2s}"})
	before := nodeFiles(n)
	const current = "/opt/current/crilens"
	n.Mkdir(filepath.Dir(current))
	n.Run("mv", lab.CrilensProgram, current)
	n.CopyProgram(released, lab.CrilensProgram)
	n.Run("crilens", "install")

	noCallFailed, stopCalling := watchKubeletCalls(t, n), callThroughLink(t, n)
	defer stopCalling()
	requireHistory := func() {}
	if recent {
		requireHistory = makeHistory(t, n)
	}
	gate := n.NewGate()
	hooked := n.Create(n.Pod("hooked", lab.PostStart(lab.Exec(gate.Command()...)), gate.Mount))
	n.WaitMetric(1, "crilens_calls_in_flight", "method=ExecSync")
	hook := n.WaitExplain(hooked, "its hook runs", func(e lab.Explanation) bool { return e.Step == "PostStartHook" })
	oldRelay, oldObserver, kubelet := n.PID(lab.Crilens), n.PID(lab.Observer), n.PID(lab.Kubelet)

	n.Run("install", current, filepath.Dir(lab.CrilensProgram))
	n.Run("crilens", "reload")
	n.WaitExited(oldObserver)
	requireRunsInstalledProgram(t, n, lab.Crilens)
	requireRunsInstalledProgram(t, n, lab.Observer)
	if recent {
		// A hook can be inferred without a relay, but only the old relay's feed has the call.
		n.WaitMetric(1, "crilens_calls_in_flight", "method=ExecSync")
		n.WaitExplain(hooked, "its hook hangs, with its true age and the config's budget", func(e lab.Explanation) bool {
			return e.Source == "proxy" && e.Step == "PostStartHook" && e.Cause.Code == "hook-hung" &&
				e.OverBudget && e.BudgetSeconds == 2 && e.Since.Sub(hook.Since).Abs() < time.Second
		})
	}
	if _, alive := n.Process(oldRelay); !alive {
		t.Error("the old relay ended before its call")
	}

	gate.Open()
	if recent {
		n.WaitMetric(1, "crilens_step_duration_seconds", "step=PostStartHook", "outcome=ok")
		waitSlowStep(t, n, hooked, "hook-hung", hasEnded)
	}
	n.WaitExited(oldRelay)
	n.WaitRunning(hooked)
	n.Run("crilens", "install") // brings the units up to date
	n.Run("crilens", "doctor")
	requireHistory()
	t.Logf("%d calls beside the kubelet's", stopCalling())
	noCallFailed()
	if restarts := n.UnitProperty("crilens", "NRestarts"); restarts != "0" || n.PID(lab.Kubelet) != kubelet {
		t.Errorf("systemd restarted the service %s times, or the upgrade restarted the kubelet", restarts)
	}

	n.Run("crilens", "uninstall")
	requireFiles(t, n, before)
	if left := serviceProcesses(n); left != nil || n.Try("test", "-e", "/run/crilens").Status == 0 {
		t.Errorf("/run/crilens is left, or these: %s", left)
	}
	requireUntouched(t, n, hooked)
}

// makeHistory has the running crilens record the slow step of a pod that is then gone. The function requires that
// crilens history still gives the step as it did.
func makeHistory(t *testing.T, n *lab.Node) (require func()) {
	gate := n.NewGate()
	pod := n.Create(n.Pod("past", lab.PostStart(lab.Exec(gate.Command()...)), gate.Mount))
	n.WaitPodEvent(pod, "StepOverBudget", "hook-hung")
	gate.Open()
	n.Delete(n.WaitRunning(pod))
	n.WaitGone(pod)
	before := waitSlowStep(t, n, pod, "hook-hung", hasEnded)
	return func() {
		t.Helper()
		if after := waitSlowStep(t, n, pod, "hook-hung", hasEnded); !reflect.DeepEqual(after, before) {
			t.Errorf("the release's history had\n%+v\nand now has\n%+v", before, after)
		}
	}
}

// requireRunsInstalledProgram fails unless the component runs the binary that is on disk now.
func requireRunsInstalledProgram(t *testing.T, n *lab.Node, c lab.Component) {
	t.Helper()
	running := fmt.Sprintf("/proc/%d/exe", n.PID(c))
	if n.Try("cmp", running, lab.CrilensProgram).Status != 0 {
		t.Fatalf("%s still runs the release", c)
	}
}

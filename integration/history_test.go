package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

const historyDir = "/var/lib/crilens"

// slowStep is an entry of crilens history -o json. It is written from the manual, so that a renamed key fails a test.
type slowStep struct {
	lab.PodReport
	Source  string  `json:"source"`
	Seconds float64 `json:"seconds"`
	Outcome string  `json:"outcome"`
	Ongoing bool    `json:"ongoing"`
	Deleted bool    `json:"deleted"`
}

// slowStepsOf returns what the history has of a pod.
func slowStepsOf(t *testing.T, n *lab.Node, pod *corev1.Pod) []slowStep {
	t.Helper()
	var history struct {
		Steps []slowStep `json:"steps"`
	}
	if err := json.Unmarshal([]byte(n.Run("crilens", "history", "-n", pod.Namespace, "--since", "1h", "-o", "json")), &history); err != nil {
		t.Fatal(err)
	}
	return slices.DeleteFunc(history.Steps, func(s slowStep) bool { return s.Pod.UID != string(pod.UID) })
}

// waitSlowStep waits until the history has a step of the pod with that cause, and no second one.
func waitSlowStep(t *testing.T, n *lab.Node, pod *corev1.Pod, code string, satisfied func(slowStep) bool) (found slowStep) {
	t.Helper()
	n.Eventually("the history has "+code+" for "+pod.Name, func() error {
		all := slowStepsOf(t, n, pod)
		same := slices.DeleteFunc(slices.Clone(all), func(s slowStep) bool { return s.Cause.Code != code })
		if len(same) != 1 || !satisfied(same[0]) {
			return fmt.Errorf("it has %+v", all)
		}
		found = same[0]
		return nil
	})
	return found
}

func hasEnded(s slowStep) bool { return s.Outcome != "" }

// plantHistory gives a node a history. The function checks whether the node still has it.
func plantHistory(t *testing.T, n *lab.Node) (require func(kept bool)) {
	t.Helper()
	records, err := os.ReadFile(lab.Checkout(t) + "/internal/output/history/testdata/v1/history.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	n.WriteFile(historyDir+"/history.jsonl", string(records))
	return func(kept bool) {
		t.Helper()
		if got := n.Try("cat", historyDir+"/history.jsonl").Stdout; kept && !strings.HasPrefix(got, string(records)) {
			t.Errorf("the history has become %q", got)
		} else if !kept && n.Try("test", "-e", historyDir).Status == 0 {
			t.Errorf("%s is still there", historyDir)
		}
	}
}

// oneShortBudget gives a pod a short budget for the step in its label "hangs", so that a busy machine makes no other slow.
const oneShortBudget = `
budgets: {defaultCall: 1h, RunPodSandbox: 1h, StopContainer: 1h, KubeletWait: 1h}
overrides:
  - {match: {labels: {hangs: RunPodSandbox}}, budgets: {RunPodSandbox: 5s}}
  - {match: {labels: {hangs: StopPodSandbox}}, budgets: {StopPodSandbox: 5s}}
  - {match: {labels: {hangs: PostStartHook}}, budgets: {PostStartHook: 5s}}
`

func TestHistoryExplainsAPodThatIsGone(t *testing.T) {
	t.Parallel()
	for mode, source := range map[config.Mode]string{config.Proxy: "proxy", config.Observe: "observer"} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, lab.Options{Mode: mode, Config: oneShortBudget})
			stops := n.RunPod("stops", lab.Label("hangs", "StopPodSandbox"))
			stopHang := n.HangCNI(stops, lab.CNIHang{OnDel: true})
			first := n.Pod("web", lab.Label("hangs", "RunPodSandbox"))
			hang := n.HangCNI(first, lab.CNIHang{Lock: true})
			first = n.Create(first)
			n.Delete(stops)

			// A new observer goes on with the steps that its predecessor recorded.
			for _, pod := range []*corev1.Pod{first, stops} {
				waitSlowStep(t, n, pod, "cni-hung", func(s slowStep) bool { return s.Ongoing })
			}
			if mode == config.Proxy {
				old := n.PID(lab.Observer)
				n.Run("crilens", "reload")
				n.WaitExited(old)
			} else {
				n.Stop(lab.Crilens)
				n.Start(lab.Crilens)
			}
			n.WaitCause(first, "cni-hung")
			n.WaitCause(stops, "cni-hung")
			n.Delete(first)
			n.WaitExplain(first, "the deletion", func(e lab.Explanation) bool { return e.State == "stopping" })
			hang.Lift()
			stopHang.Lift()
			n.WaitGone(first)
			n.WaitGone(stops)
			s := waitSlowStep(t, n, first, "cni-hung", hasEnded)
			if s.Step != "RunPodSandbox" || s.Source != source || !s.Deleted || s.Ongoing || s.Seconds < lab.ShortBudget.Seconds() {
				t.Errorf("the step is %+v", s)
			}
			waitSlowStep(t, n, stops, "cni-hung", hasEnded)

			gate := n.NewGate()
			second := n.Create(n.Pod("web", lab.Label("hangs", "PostStartHook"), lab.PostStart(lab.Exec(gate.Command()...)), gate.Mount))
			n.WaitPodEvent(second, "StepOverBudget", "hook-hung")
			gate.Open()
			n.Delete(n.WaitRunning(second))
			n.WaitGone(second)
			for pod, want := range map[*corev1.Pod][]string{
				first:  {"phase=PodStart", "outcome=interrupted", "RunPodSandbox:", ":cni-hung"},
				stops:  {"phase=PodTermination", "outcome=finished", "StopPodSandbox:", ":cni-hung"},
				second: {"phase=PodStart", "outcome=finished", "PostStartHook/app:", ":hook-hung"},
			} {
				line := `msg="pod was slow" ` + want[0] + " pod=" + pod.Namespace + "/" + pod.Name + " uid=" + string(pod.UID)
				t.Log(n.WaitLog(lab.Crilens, append(want, line)...))
				if count := strings.Count(n.Log(lab.Crilens), line); count != 1 {
					t.Errorf("%d lines have %s", count, line)
				}
			}

			// As after a reboot, nothing is left of what crilens knew but the history.
			n.Stop(lab.Crilens)
			n.Run("rm", "-r", "/run/crilens/admin.state")
			requireRecalled(t, n, first, second)
			n.Start(lab.Crilens)
			requireRecalled(t, n, first, second)
			t.Log(n.Run("crilens", "history"), n.Run("crilens", "explain", "web"), n.Run("crilens", "explain", string(first.UID)), n.Run("crilens", "explain", "stops"))
			if open := n.Run("find", historyDir, "-perm", "/077", "-o", "!", "-user", "root"); open != "" {
				t.Errorf("others than root may use %s", open)
			}
		})
	}
}

// requireRecalled checks what is said of two pods named web, of which the first hung in CNI and the second in a hook.
func requireRecalled(t *testing.T, n *lab.Node, first, second *corev1.Pod) {
	t.Helper()
	requireMentions(t, n.Run("crilens", "history"), "RunPodSandbox", "cni-hung", "pod deleted", "hook-hung", "TIME LOST")
	requireMentions(t, n.Run("crilens", "explain", "web"), "web is gone", "hook-hung", "Several pods had this name", string(first.UID))
	for name, want := range map[string]struct {
		pod        *corev1.Pod
		code, step string
	}{"web": {second, "hook-hung", "PostStartHook"}, string(first.UID): {first, "cni-hung", "RunPodSandbox"}} {
		var e lab.Explanation
		if err := json.Unmarshal([]byte(n.Run("crilens", "explain", name, "-o", "json")), &e); err != nil {
			t.Fatal(err)
		}
		hasStep := slices.ContainsFunc(e.Timeline, func(s lab.Step) bool { return s.Step == want.step && s.Seconds >= lab.ShortBudget.Seconds() })
		if e.Pod.UID != string(want.pod.UID) || e.State != "gone" || e.Cause.Code != want.code || len(e.Cause.Evidence) == 0 || e.Cause.Advice != "" || !hasStep {
			t.Errorf("explain %s: %+v", name, e)
		}
	}
}

func TestLongHistoryAloneSuffersFromABadDisk(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: oneShortBudget})
	// startSlowly requires the events and the log line of a pod that hangs, and that it then runs.
	startSlowly := func(name string) *corev1.Pod {
		pod := n.Pod(name, lab.Label("hangs", "RunPodSandbox"))
		hang := n.HangCNI(pod, lab.CNIHang{})
		pod = n.Create(pod)
		n.WaitPodEvent(pod, "StepOverBudget", "cni-hung")
		hang.Lift()
		n.WaitPodEvent(pod, "StepFinished")
		n.WaitLog(lab.Crilens, "pod was slow", string(pod.UID))
		return n.WaitRunning(pod)
	}
	waitDoctor := func(parts ...string) {
		n.Eventually(fmt.Sprintf("doctor says %q", parts), func() error {
			out := n.Try("crilens", "doctor").Stdout
			if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(out, part) }) {
				return fmt.Errorf("it says:\n%s", out)
			}
			return nil
		})
	}

	n.Mkdir(historyDir)
	n.Run("mount", "-t", "tmpfs", "-o", "size=256k", "small", historyDir)
	n.Run("fallocate", "-l", "256k", historyDir+"/filler")
	full := startSlowly("full")
	waitDoctor("warn  history", "no space left on device")
	n.Remove(historyDir + "/filler")
	waitSlowStep(t, n, full, "cni-hung", hasEnded)

	n.Run("mount", "-o", "remount,ro", historyDir)
	readOnly := startSlowly("read-only")
	waitDoctor("warn  history", "read-only file system")
	n.Run("umount", historyDir)
	waitSlowStep(t, n, readOnly, "cni-hung", hasEnded)

	dead := n.DeadMount()
	n.Run("rm", "-r", historyDir)
	n.Run("ln", "-s", dead.Path, historyDir)
	hung := startSlowly("hung")
	waitDoctor("warn  history", "has hung for")
	requireMentions(t, n.Run("crilens", "explain", "hung"), "hung is running", "The history cannot be read")
	dead.Lift()
	waitDoctor("ok    history")
	waitSlowStep(t, n, hung, "cni-hung", hasEnded)
	if m := n.Metrics(); m.Sum("crilens_dropped_total") != 0 || m.Sum("crilens_observer_restarts_total") != 0 {
		t.Errorf("something was dropped, or the observer was replaced:\n%s", m.Text)
	}
}

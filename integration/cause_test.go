package integration

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/jaeger"
)

// Its nodes are favoured. With a budget of 5 s, a cause is in the first warning only if the fault strikes in the step's
// first seconds, and with an even share of a saturated machine runc alone takes that long.
func TestCausesOfFaultsInForceAtOnce(t *testing.T) {
	t.Parallel()
	t.Run("proxy", func(t *testing.T) {
		faultsAtOnce(t, lab.Options{Config: lab.ShortBudgets, Favoured: true, MovedFolders: true, StockStatistics: true}, "v3")
	})
	t.Run("containerd 1.6", func(t *testing.T) {
		faultsAtOnce(t, lab.Options{Config: lab.ShortBudgets, Favoured: true, Containerd: lab.Containerd16}, "v2")
	})
}

func faultsAtOnce(t *testing.T, options lab.Options, taskAPI string) {
	n := lab.Start(t, options)
	var hung []hungPod
	for _, hang := range hangs {
		hung = append(hung, hang(n))
	}
	waitOwnCauses(n, hung)
	checkVerbose(t, n, taskAPI)
	followLooks(t, n, hung)
	if n.Source() == "proxy" {
		checkFirstWarnings(t, n, hung)
		if lab.Runtime == lab.Containerd {
			checkStatisticsNameThePod(t, n, hung[slices.IndexFunc(hung, func(h hungPod) bool { return h.code == "shim-unresponsive" })])
		}
		checkNoSecretsOfTheNode(t, n.AllEvents())
	}
	for _, view := range n.Views() {
		waitOwnCauses(view, hung)
		for _, h := range hung {
			view.Record(h.pod, h.code)
		}
	}

	for _, h := range hung {
		h.lift()
	}
	for _, h := range hung {
		h.waitMovedOn(n)
	}
}

func waitOwnCauses(n *lab.Node, hung []hungPod) {
	n.Eventually("each pod has its own cause", func() error { return ownCauses(n, hung) })
}

func ownCauses(n *lab.Node, hung []hungPod) error {
	status := n.Status("--all")
	var wrong []error
	for _, h := range hung {
		report, _ := status.Find(h.pod)
		wrong = append(wrong, h.explainedBy(report))
	}
	return errors.Join(wrong...)
}

func checkVerbose(t *testing.T, n *lab.Node, taskAPI string) {
	t.Helper()
	n.Eventually("explain --verbose has all that a bug report needs", func() error {
		verbose := n.Run("crilens", "explain", "--verbose", n.Namespace+"/mount-hook")
		if strings.Contains(verbose, "s3cret") {
			t.Errorf("it shows an argument of the hook:\n%s", verbose)
		}
		for _, part := range append(
			lab.ByRuntime([]string{"runtime: containerd", "containerd-shim-runc-v2", "is running", "task API " + taskAPI}, []string{"runtime: cri-o", "conmon"}),
			"kernel: ", "fuse_", fmt.Sprintf("%s (%d)", lab.Runtime, n.PID(lab.Runtime)), fmt.Sprintf("kubelet (%d)", n.PID(lab.Kubelet)),
		) {
			if !strings.Contains(strings.Join(strings.Fields(verbose), " "), part) {
				return fmt.Errorf("it lacks %q:\n%s", part, verbose)
			}
		}
		return nil
	})
}

// checkFirstWarnings requires each pod's cause in its very first warning, and within 2 s of the budget.
func checkFirstWarnings(t *testing.T, n *lab.Node, hung []hungPod) {
	t.Helper()
	var latest time.Duration
	for _, h := range hung {
		if h.quiet {
			if warnings := n.PodEvents(h.pod).FromCrilens().Warnings(); len(warnings) > 0 {
				t.Errorf("%s is within its budget, yet has:\n%s", h.pod.Name, warnings)
			}
			continue
		}
		n.WaitPodEvent(h.pod, "StepOverBudget", h.step, h.says, "("+h.code+")")
		// An event's times are whole seconds, so the time is that of its line in the log.
		line := n.WaitLog(lab.Crilens, "reason=StepOverBudget", "uid="+string(h.pod.UID), "step="+h.step)
		at, err := time.Parse(time.RFC3339Nano, strings.TrimPrefix(strings.Fields(line)[0], "time="))
		if err != nil || !strings.Contains(line, "cause="+h.code) {
			t.Errorf("the first warning of %s is %s", h.pod.Name, line)
		}
		// A stopped shim fails each attempt after a moment. While a fault is proven, the time between attempts counts too.
		e := n.Explain(h.pod)
		late := at.Sub(e.Since) - time.Duration(e.BudgetSeconds*float64(time.Second))
		if latest = max(latest, late); late > 2*time.Second {
			t.Errorf("the warning of %s came %s after its budget", h.pod.Name, late)
		}
		n.WaitMetric(1, "crilens_steps_over_budget_total", "step="+h.step, "cause="+h.code)
	}
	t.Logf("each warning had its cause at most %s after the budget", latest.Round(time.Millisecond))
}

// ofTheNode matches a path, and a PID as crilens writes one.
var ofTheNode = regexp.MustCompile(`(^|[\s"(=])/\w|\(\d+\)|(process|thread|kill -\w+) \d`)

func checkNoSecretsOfTheNode(t *testing.T, events lab.Events) {
	t.Helper()
	for _, event := range events.FromCrilens() {
		if event.InvolvedObject.Kind == "Pod" && ofTheNode.MatchString(event.Message) {
			t.Errorf("the users of %s read a host path or a PID: %s", event.InvolvedObject.Name, event.Message)
		}
	}
}

func checkStatisticsNameThePod(t *testing.T, n *lab.Node, shim hungPod) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cri := n.DialCRI(lab.ProxySocket)
	go func() { _, _ = cri.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{}) }()
	n.WaitNodeEvent("StepOverBudget", "ListContainerStats", "the shim of pod "+n.Namespace+"/"+shim.pod.Name)
}

func TestCauseOfACallThatTheKubeletGaveUp(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Kubelet: "runtimeRequestTimeout: 5s"})
	network := n.Pod("network")
	cni := n.HangCNI(network, lab.CNIHang{ChildSurvives: true, Once: true})
	n.Create(network)
	mount := n.DeadMount()
	volume := n.Create(n.Pod("volume", lab.HostPath("data", mount.Path)))
	failing := n.Pod("failing")
	failing.Spec.SecurityContext = &corev1.PodSecurityContext{Sysctls: []corev1.Sysctl{{Name: "net.ipv4.ip_local_port_range", Value: "none"}}}
	createAndWatchRetries(t, n, failing)

	n.WaitExited(cni.WaitHit())
	for _, h := range []hungPod{
		{pod: network, code: "cni-hung", step: "RunPodSandbox", says: "cni-child, left behind by CNI plugin lab-cni"},
		{pod: volume, code: "mount-blocked", step: "CreateContainer", says: "volume data", path: mount.Path},
	} {
		n.WaitPodEvent(h.pod, "CallStillHeld", h.says)
		// The retries fail with "name is reserved", which is only a symptom.
		report := n.WaitExplain(h.pod, "a retry", func(e lab.Explanation) bool { return e.Attempts > 1 })
		if err := h.explainedBy(report.PodReport); err != nil {
			t.Error(err)
		}
		if age := time.Since(report.Since); age < 5*time.Second {
			t.Errorf("%s has waited %s, which leaves out the first attempt", h.pod.Name, age)
		}
	}
	if cause := n.WaitCause(failing, "retry-loop").Cause; !strings.Contains(cause.Summary, "invalid argument") {
		t.Errorf("the summary lacks the error: %s", cause.Summary)
	}
	n.WaitPodEvent(failing, "StepOverBudget", "ip_local_port_range", "invalid argument (retry-loop)")
	checkNoSecretsOfTheNode(t, n.AllEvents())
	cni.Lift()
	mount.Lift()
	n.WaitRunning(network)
	n.WaitRunning(volume)
}

func TestCauseOfTroubleOnTheWholeNode(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{"proxy": {Config: lab.ShortBudgets}, "snapshot": {Config: lab.ShortBudgets, WithoutCrilens: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			options.Diskless = true
			troubleOnTheWholeNode(t, lab.Start(t, options), !options.WithoutCrilens)
		})
	}
}

func troubleOnTheWholeNode(t *testing.T, n *lab.Node, proxied bool) {
	waitNodeCause := func(want hungPod) {
		t.Helper()
		n.Eventually("status shows "+want.code+" alone", func() error {
			causes := n.Status().NodeCauses
			if len(causes) != 1 {
				return fmt.Errorf("it shows %+v", causes)
			}
			return want.namedBy(causes[0])
		})
	}

	var unexplained *corev1.Pod
	if proxied {
		unexplained = waitsWithoutAWitness(n)
	}
	kubelet := n.Freeze(lab.Kubelet)
	pod := n.Create(n.Pod("waits"))
	waitNodeCause(hungPod{code: "kubelet-stalled", pid: kubelet.PID})
	if proxied {
		n.WaitPodEvent(pod, "StepOverBudget", "the kubelet is stopped")
		waitPodStuck(n, unexplained, "KubeletStalled")
	}
	kubelet.Lift()
	n.WaitRunning(pod)
	if proxied {
		requireKubeletNoLongerBlamed(t, n, unexplained)
	}

	runtime := n.Freeze(lab.Runtime)
	waitNodeCause(hungPod{code: "runtime-stalled", pid: runtime.PID})
	held := n.Create(n.Pod("held"))
	n.WaitCause(held, "runtime-stalled")
	runtime.Lift()
	n.WaitRunning(held)

	n.Kill(lab.Runtime)
	waitNodeCause(hungPod{code: "runtime-down", path: lab.RuntimeSocket})
	n.WaitCause(n.Create(n.Pod("orphaned")), "runtime-down")
	n.Start(lab.Runtime)

	// The new runtime's children are recognised as the old one's were.
	h := cniWaitsForALock(n)
	if err := h.explainedBy(n.WaitCause(h.pod, h.code).PodReport); err != nil {
		t.Error(err)
	}
	if causes := n.Status().NodeCauses; len(causes) > 0 {
		t.Errorf("the node has recovered, yet shows %+v", causes)
	}

	// A snapshot has not seen the kubelet exit, and cannot tell that from one which runs out of its sight.
	if n.Source() != "snapshot" {
		n.Kill(lab.Kubelet)
		requireMentions(t, n.WaitCause(n.Create(n.Pod("untended")), "kubelet-stalled").Cause.Summary, "the kubelet is not running")
	}
}

func TestCauseReachesTheSpans(t *testing.T) {
	t.Parallel()
	n := lab.Shared(t)
	waitSpan := func(trace, name, code string) {
		t.Helper()
		n.WaitTrace(trace, name+" with the cause "+code, func(spans jaeger.Spans) bool {
			return len(spans.Named(name).Where(func(s jaeger.Span) bool { return s.Attributes["crilens.cause"] == code })) > 0
		})
	}
	deaf := n.RunPod("deaf", lab.Script("exec sleep 9999"), lab.Grace(5))
	hung := cniWaitsForALock(n)
	n.Delete(deaf)

	waitSpan(lab.TraceID(hung.pod), "RunPodSandbox over budget", "cni-hung")
	// The span gets the cause that held longest, and on a busy machine runc takes seconds too.
	n.WaitPodEvent(hung.pod, "StepProgress", "cni-hung")
	hung.lift()
	waitSpan(lab.TraceID(hung.pod), "RunPodSandbox", "cni-hung")

	n.WaitGone(deaf)
	killed := n.WaitCause(deaf, "sigterm-ignored")
	if !strings.Contains(killed.Cause.Summary, "container app did not exit within its grace period") {
		t.Errorf("the pod that was killed: %+v", killed.Cause)
	}
	waitSpan(killed.TraceID, "StopContainer", "sigterm-ignored")
	if events := n.PodEvents(deaf).FromCrilens().Mentioning("sigterm-ignored"); len(events) > 0 {
		t.Errorf("it raises no event, yet:\n%s", events)
	}
}

// containerd's CRI plugin knows of no paused state, so it goes on listing such a container as running.
func TestShimAndRuntimeAreSeenToDisagree(t *testing.T) {
	t.Parallel()
	n := lab.SharedDefaults(t)
	pod := n.Create(n.Pod("web", lab.PostStart(lab.Exec("/bin/sleep", "7004"))))
	hook, id := pidOf(n, "/bin/sleep", "7004"), n.WaitContainer(pod, lab.App)
	n.Run("ctr", "--namespace", "k8s.io", "tasks", "pause", id)
	defer func() {
		n.Run("ctr", "--namespace", "k8s.io", "tasks", "resume", id)
		_ = n.Machine.Signal(hook, syscall.SIGKILL)
	}()
	n.Eventually("explain --verbose says so", func() error {
		verbose := n.Run("crilens", "explain", "--verbose", n.Namespace+"/web")
		for _, part := range []string{"cgroup-frozen", "the runtime lists container app as running, but its shim says paused"} {
			if !strings.Contains(strings.Join(strings.Fields(verbose), " "), part) {
				return errors.New(verbose)
			}
		}
		return nil
	})
}

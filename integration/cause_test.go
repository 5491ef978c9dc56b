package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

func TestCausesOfFaultsInForceAtOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		options lab.Options
		taskAPI string
	}{
		"proxy":          {lab.Options{Config: lab.ShortBudgets, MovedFolders: true}, "v3"},
		"containerd 1.6": {lab.Options{Config: lab.ShortBudgets, Containerd: lab.Containerd16}, "v2"},
		"snapshot":       {lab.Options{WithoutCrilens: true, MovedFolders: true}, "v3"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, c.options)
			hung := map[string]hungPod{}
			for _, hang := range hangs {
				h := hang(n)
				hung[h.pod.Name] = h
			}
			hung["imitator"] = imitator(n, hung["runc-sandbox"].pod)

			n.Eventually("each pod has its own cause", func() error {
				status := n.Status("--all")
				var wrong []error
				for _, h := range hung {
					report, _ := status.Find(h.pod)
					wrong = append(wrong, h.explainedBy(report))
				}
				return errors.Join(wrong...)
			})

			verbose := n.Run("crilens", "explain", "--verbose", n.Namespace+"/mount-hook")
			t.Log(verbose)
			for _, part := range []string{"containerd-shim-runc-v2", "is running", "task API " + c.taskAPI, "fuse_"} {
				if !strings.Contains(strings.Join(strings.Fields(verbose), " "), part) {
					t.Errorf("explain --verbose lacks %q", part)
				}
			}
			if strings.Contains(verbose, "s3cret") {
				t.Error("explain --verbose shows an argument of the hook")
			}
			if !c.options.WithoutCrilens {
				for _, h := range hung {
					checkFirstWarning(t, n, h)
				}
				checkStatisticsNameThePod(t, n, hung["shim"])
			}

			for _, h := range hung {
				h.lift()
			}
			for _, h := range hung {
				if strings.HasPrefix(h.step, "Stop") {
					n.WaitGone(h.pod)
				}
			}
		})
	}
}

// checkFirstWarning requires the cause in the very first warning, and within 2 s of the budget.
func checkFirstWarning(t *testing.T, n *lab.Node, h hungPod) {
	t.Helper()
	if h.quiet {
		if warnings := n.PodEvents(h.pod).FromCrilens().Warnings(); len(warnings) > 0 {
			t.Errorf("%s is within its budget, yet has:\n%s", h.pod.Name, warnings)
		}
		return
	}
	event := n.WaitPodEvent(h.pod, "StepOverBudget", h.step, h.says)
	if all := n.PodEvents(h.pod).Reason("StepOverBudget").Mentioning(h.step); len(all) != 1 || event.Count > 1 {
		t.Errorf("%s was first given another cause:\n%s", h.pod.Name, all)
	}
	if h.path != "" && strings.Contains(event.Message, h.path) {
		t.Errorf("the pod's event names a host path: %s", event.Message)
	}
	report := n.Explain(h.pod)
	due := report.Since.Add(time.Duration(report.BudgetSeconds * float64(time.Second)))
	if late := event.FirstTimestamp.Sub(due); late > 2*time.Second {
		t.Errorf("the event of %s came %s after its budget", h.pod.Name, late)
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
	n.Create(failing)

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
	cni.Lift()
	mount.Lift()
	n.WaitRunning(network)
	n.WaitRunning(volume)
}

func TestCauseOfTroubleOnTheWholeNode(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets})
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

	kubelet := n.Freeze(lab.Kubelet)
	pod := n.Create(n.Pod("waits"))
	waitNodeCause(hungPod{code: "kubelet-stalled", pid: kubelet.PID})
	n.WaitPodEvent(pod, "StepOverBudget", "the kubelet is stopped")
	kubelet.Lift()
	n.WaitRunning(pod)

	runtime := n.Freeze(lab.Containerd)
	waitNodeCause(hungPod{code: "runtime-stalled", pid: runtime.PID})
	runtime.Lift()

	n.Kill(lab.Containerd)
	waitNodeCause(hungPod{code: "runtime-down", path: lab.RuntimeSocket})
	n.Start(lab.Containerd)

	// The new runtime's children are recognised as the old one's were.
	h := cniWaitsForALock(n)
	if err := h.explainedBy(n.WaitCause(h.pod, h.code).PodReport); err != nil {
		t.Error(err)
	}
	if causes := n.Status().NodeCauses; len(causes) > 0 {
		t.Errorf("the node has recovered, yet shows %+v", causes)
	}
}

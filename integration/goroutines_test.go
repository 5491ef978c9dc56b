package integration

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/integration/internal/lab"
)

const plantedSecret = "planted-7f3a9c1e-in-memory"

// blockedPod is a pod that waits at a place for which crilens has no rule.
type blockedPod struct {
	pod                  *corev1.Pod
	code, says, function string
}

func (b blockedPod) explainedBy(status lab.Status) error {
	report, _ := status.Find(b.pod)
	c := report.Cause
	if c.Code != b.code || !strings.Contains(c.Summary, b.says) || !strings.Contains(c.Evidence[0].Text, b.function) {
		return fmt.Errorf("%s should be %s %q in %s, and is in %s: %+v", b.pod.Name, b.code, b.says, b.function, report.Step, c)
	}
	return nil
}

// holdInPodFolder creates a pod, and holds a component at a folder whose name has the pod's UID.
func holdInPodFolder(n *lab.Node, name string, c lab.Component, folder func(*corev1.Pod) string) (*corev1.Pod, *lab.Fault) {
	pod := n.Pod(name, lab.Env("TOKEN", plantedSecret))
	network := n.HangCNI(pod, lab.CNIHang{})
	n.Create(pod)
	network.WaitHit()
	n.Mkdir(folder(pod))
	held := n.HoldAt(c, folder(pod))
	network.Lift()
	return pod, held
}

func TestHangsWithNoRuleGetTheirFunction(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{
		"proxy":                      {Config: lab.ShortBudgets},
		"snapshot of containerd 1.6": {Config: lab.ShortBudgets, WithoutCrilens: true, Containerd: lab.Containerd16},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := lab.Start(t, options)
			root := n.Folders.KubeletRoot
			healthy := n.RunPod("healthy")
			var blocked []blockedPod
			var faults []*lab.Fault
			expect := func(pod *corev1.Pod, held *lab.Fault, code, says, function string) {
				blocked, faults = append(blocked, blockedPod{pod, code, says, function}), append(faults, held)
			}
			explained := func() error {
				status := n.Status("--all")
				var wrong []error
				for _, b := range blocked {
					wrong = append(wrong, b.explainedBy(status))
				}
				if report, _ := status.Find(healthy); report.Cause.Code != "" {
					t.Fatalf("a healthy pod has %+v", report.Cause)
				}
				return errors.Join(wrong...)
			}

			pod, held := holdInPodFolder(n, "hosts", lab.Kubelet, func(p *corev1.Pod) string { return root + "/pods/" + string(p.UID) })
			expect(pod, held, "kubelet-blocked", "while writing the pod's hosts file", "kubelet.ensureHostsFile")
			pod, held = holdInPodFolder(n, "message", lab.Kubelet, func(p *corev1.Pod) string {
				return root + "/pods/" + string(p.UID) + "/containers/" + lab.App
			})
			expect(pod, held, "kubelet-blocked", "while preparing the container's configuration", "RealOS")
			pod, held = holdInPodFolder(n, "log", lab.Containerd, func(p *corev1.Pod) string {
				return fmt.Sprintf("/var/log/pods/%s_%s_%s/%s", p.Namespace, p.Name, p.UID, lab.App)
			})
			expect(pod, held, "runtime-blocked", "while opening the container's log", "openLogFile")

			n.Mkdir(root + "/seccomp")
			n.WriteFile(root+"/seccomp/all.json", `{"defaultAction":"SCMP_ACT_ALLOW"}`)
			held = n.HoldAt(lab.Containerd, root+"/seccomp/all.json")
			pod = n.Pod("seccomp", lab.Env("TOKEN", plantedSecret))
			pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{
				SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeLocalhost, LocalhostProfile: new("all.json")},
			}
			expect(n.Create(pod), held, "runtime-blocked", "while loading the seccomp profile", "WithProfile")

			// The kubelet reads this file for its first pull, under a lock that every pull needs.
			n.WriteFile(root+"/config.json", `{"auths":{}}`)
			held = n.HoldAt(lab.Kubelet, root+"/config.json")
			pod = n.Create(n.Pod("login", lab.Image(n.NewImage("login").Ref)))
			held.WaitHit()
			expect(pod, held, "kubelet-blocked", "the kubelet is blocked while looking up the registry's credentials", "DockerConfigJSONFile")
			pod = n.Create(n.Pod("behind-lock", lab.Image(n.NewImage("behind").Ref)))
			expect(pod, held, "kubelet-blocked", "the pod waits behind another pod", "DockerConfigJSONFile")
			n.Eventually("each pod has its function", explained)
			for _, b := range blocked {
				n.Record(b.pod, b.code)
			}

			// Admission saves a checkpoint, in the loop that all new pods go through.
			held = n.HoldAtFilesIn(lab.Kubelet, root)
			pod = n.Pod("admitted")
			pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1m")}
			n.Create(pod)
			held.WaitHit()
			expect(pod, held, "kubelet-blocked", "the kubelet is blocked while saving its state to disk", "TempFile")
			expect(n.Create(n.Pod("behind-loop")), held, "kubelet-blocked", "the pod waits behind another pod: the kubelet's main loop", "TempFile")
			n.Eventually("the pods that are not admitted have theirs", explained)

			command := n.Explain(blocked[0].pod).Cause.Command
			said := []string{n.Run("sh", "-c", command), n.Run("crilens", "explain", "--verbose", "-o", "json", n.Namespace+"/seccomp")}
			if !strings.Contains(said[0], "kubelet.(*Kubelet).SyncPod") {
				t.Errorf("%s shows no stack:\n%s", command, said[0])
			}
			if !options.WithoutCrilens {
				n.WaitPodEvent(blocked[0].pod, "StepOverBudget", "(kubelet-blocked)")
				said = append(said, n.Log(lab.Crilens), n.AllEvents().String(), n.Metrics().Text, n.Run("sh", "-c", "cat /run/crilens/admin.state/*"))
			}
			if i := slices.IndexFunc(said, func(text string) bool { return strings.Contains(text, plantedSecret) }); i >= 0 {
				t.Errorf("the secret is in:\n%s", said[i])
			}

			for _, held := range faults {
				held.Lift()
			}
			for _, b := range blocked {
				n.WaitRunning(b.pod)
			}
		})
	}
}

// looks returns how often the probe of goroutines has run, and for how long in all.
func looks(n *lab.Node) (count uint64, seconds float64) {
	for _, m := range n.Metrics().Families["crilens_probe_duration_seconds"].GetMetric() {
		if m.GetLabel()[0].GetValue() == "goroutines" {
			return m.GetHistogram().GetSampleCount(), m.GetHistogram().GetSampleSum()
		}
	}
	return 0, 0
}

func TestLongLooksDuringChurn(t *testing.T) {
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, StockStatistics: true})
	// Each status then has a step to explain.
	stuck, _ := holdInPodFolder(n, "stuck", lab.Kubelet, func(p *corev1.Pod) string { return n.Folders.KubeletRoot + "/pods/" + string(p.UID) })
	n.WaitCause(stuck, "kubelet-blocked")
	kubelet, runtime, logged := n.PID(lab.Kubelet), n.PID(lab.Containerd), len(n.Log(lab.Kubelet))

	first, _ := looks(n)
	var live []*corev1.Pod
	var made int
	for count := first; count < first+1000; count, _ = looks(n) {
		if len(live) < 3 {
			made++
			live = append(live, n.Create(n.Pod(fmt.Sprint("churn-", made), lab.Grace(1))))
		}
		if n.Get(live[0]).Status.Phase == corev1.PodRunning {
			n.Delete(live[0])
			live = live[1:]
		}
		for range 20 {
			for _, report := range n.Status("--all").Pods {
				if blocked := strings.HasSuffix(report.Cause.Code, "-blocked"); blocked != (report.Pod.Name == stuck.Name) {
					t.Errorf("%s in %s has %+v", report.Pod.Name, report.Step, report.Cause)
				}
			}
		}
	}
	metrics := n.Metrics()
	for _, failure := range regexp.MustCompile(`(?m)^.*rpc error: code = ([A-Za-z]+).*$`).FindAllStringSubmatch(n.Log(lab.Kubelet)[logged:], -1) {
		// The kubelet asks about what it has removed, and is told that there is none.
		if failure[1] != "NotFound" {
			t.Errorf("a call failed: %s", failure[0])
		}
	}
	if restarts := metrics.Sum("crilens_observer_restarts_total"); restarts > 0 || n.PID(lab.Kubelet) != kubelet || n.PID(lab.Containerd) != runtime {
		t.Errorf("the observer restarted %v times, or the kubelet or the runtime did", restarts)
	}
	t.Logf("%d pods came and went; %v looks failed or ran late", made, metrics.Sum("crilens_probe_failures_total", "probe=goroutines"))
}

func TestLongLooksAtAFullNode(t *testing.T) {
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, StockStatistics: true})
	// These need no sandbox, and each has a worker and a watch in the kubelet.
	for i := range 110 {
		n.Create(n.Pod(fmt.Sprint("crowd-", i), lab.Volume("tls", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: fmt.Sprint("tls-", i)}})))
	}
	n.Eventually("all wait for their volume", func() error {
		if waiting := slices.DeleteFunc(n.Status("--all").Pods, func(r lab.PodReport) bool { return r.Cause.Code != "volume-not-ready" }); len(waiting) < 110 {
			return fmt.Errorf("%d do", len(waiting))
		}
		return nil
	})
	quickest, allocated := math.Inf(1), math.Inf(1)
	for range 20 {
		count, seconds := looks(n)
		bytes := n.Metrics().Sum("go_memstats_alloc_bytes_total")
		n.Status()
		if after, then := looks(n); after == count+1 {
			quickest, allocated = min(quickest, then-seconds), min(allocated, n.Metrics().Sum("go_memstats_alloc_bytes_total")-bytes)
		}
	}
	t.Logf("with 110 stuck pods the quickest look took %.0f ms, and a whole inspection allocated %.1f MiB", quickest*1000, allocated/(1<<20))
}

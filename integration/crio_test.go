package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// What the tests expect where the runtimes differ.
var (
	// createsIn is the step in which runc creates a container.
	createsIn = lab.ByRuntime("StartContainer", "CreateContainer")
	// halfStored is how far a lab.StalledImage comes. CRI-O does not show an image's size.
	halfStored = lab.ByRuntime("4.0 MiB of 8.0 MiB", "4.0 MiB")
)

// shownSize is the total in the progress of a pull.
func shownSize(n *lab.Node, image *registry.Image) float64 {
	return lab.ByRuntime(float64(image.Size-n.Busybox.Size()), 0)
}

// onCRIO runs a test in both modes, each on a node of its own. Only "make test-crio" runs the tests in this file.
func onCRIO(t *testing.T, options lab.Options, test func(*testing.T, *lab.Node)) {
	t.Parallel()
	lab.CRIOPrograms(t)
	for _, mode := range []config.Mode{config.Proxy, config.Observe} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			options := options
			options.Mode = mode
			test(t, lab.Start(t, options))
		})
	}
}

// OpenShift pulls in parallel, and nothing in a download's path says whose it is.
func TestCRIOPullsAndItsStore(t *testing.T) {
	onCRIO(t, lab.Options{Config: lab.ShortBudgets, ParallelPulls: true}, func(t *testing.T, n *lab.Node) {
		if report := n.Try("crilens", "doctor").Stdout; !strings.Contains(report, "ok    probes") || !strings.Contains(report, "ok    runtime     cri-o") {
			t.Errorf("doctor says:\n%s", report)
		}
		n.WriteFile("/var/tmp/container_images_storage1/1", "part of a layer") // as a killed podman leaves it

		// CRI-O lets the image go only while no sandbox has it.
		pause := n.ReplacePauseImage(registry.RandomLayer(8 * mebibyte))
		pause.StallAfter(4 * mebibyte)
		first := n.Create(n.Pod("sandbox"))
		n.WaitPodEvent(first, "StepOverBudget", "RunPodSandbox", "sandbox (pause) image", halfStored)
		pause.Lift()
		n.WaitRunning(first)

		slow, stalled, silent := n.NewImage("slow", registry.RandomLayer(40*mebibyte)), n.StalledImage("stalled"), n.NewImage("silent", registry.RandomLayer(1024))
		slow.Throttle(mebibyte / 2)
		silent.StallResolving()
		moving, standing, resolving := n.Create(n.Pod("slow", lab.Image(slow.Ref))), n.Create(n.Pod("stalled", lab.Image(stalled.Ref))), n.Create(n.Pod("silent", lab.Image(silent.Ref)))

		n.WaitExplain(moving, "a rate", func(e lab.Explanation) bool {
			return e.Progress.Done > 5*mebibyte && strings.Contains(e.Cause.Summary, "KiB/s")
		})
		before, got, after := float64(slow.Sent()), n.Explain(moving), float64(slow.Sent())
		var done, rate float64
		_, err := fmt.Sscanf(got.Cause.Summary, "downloading image "+slow.Ref+": %f MiB at %f KiB/s", &done, &rate)
		if err != nil || got.Cause.Code != "pull-slow" || got.Progress.Done < before-mebibyte || got.Progress.Done > after || rate < 400 || rate > 600 {
			t.Errorf("%.0f to %.0f bytes were sent at 512 KiB/s: %+v", before, after, got)
		}
		got = n.WaitCause(standing, "pull-stalled")
		requireMentions(t, got.Cause.Summary, stalled.Ref+" has stood at 4.0 MiB for")
		if strings.Contains(fmt.Sprint(got.Cause.Evidence), "order of start") {
			t.Errorf("the pull is only guessed to be the pod's: %v", got.Cause.Evidence)
		}
		requireMentions(t, n.WaitCause(resolving, "pull-stalled").Cause.Summary, silent.Ref+" has had no manifest")
		slow.Lift()
		silent.Lift()
		n.WaitRunning(moving)
		n.WaitRunning(resolving)
		n.WaitExplain(standing, "CRI-O's own setting", func(e lab.Explanation) bool { return strings.Contains(e.Cause.Advice, "pull_progress_timeout") })
		stalled.Lift()
		n.WaitRunning(standing)

		lock := n.LockFile(lab.CRIOStore + "/overlay-layers/layers.lock")
		locked := []hungPod{{pod: n.Create(n.Pod("first"))}, {pod: n.Create(n.Pod("second"))}}
		for _, h := range locked {
			h.code, h.says, h.pid, h.path = "runtime-blocked", "a file lock", lock.PID, lock.Path
			cause := n.WaitExplain(h.pod, "the lock's holder", func(e lab.Explanation) bool { return h.namedBy(e.Cause) == nil }).Cause
			if t.Logf("%s\n%s", cause.Summary, cause.Advice); strings.Contains(cause.Advice, "restart") {
				t.Error("a restart does not free the lock")
			}
		}
		lock.Lift()
		for _, h := range locked {
			n.WaitRunning(h.pod)
		}
	})
}

func TestCRIOErrorsAreExplained(t *testing.T) {
	onCRIO(t, lab.Options{ParallelPulls: true}, func(t *testing.T, n *lab.Node) {
		create := func(name string, options ...lab.PodOption) *corev1.Pod { return n.Create(n.Pod(name, options...)) }
		private := n.NewImage("private")
		private.RequireLogin("robot", "s3cret")
		network := n.Pod("network")
		n.FailCNI(network, "error getting ClusterInformation: connection is unauthorized: Unauthorized")
		for _, f := range []failing{
			{pod: n.Create(network), code: "step-failed", says: "refuses the CNI plugin's credentials"},
			{pod: create("typo", lab.Image(registry.Host+"/absent:v1")), code: "pull-failed", says: "not found in the registry"},
			{pod: create("private", lab.Image(private.Ref)), code: "pull-failed", says: "denies access"},
			{pod: create("limited", refusedImage(n, "limited", http.StatusTooManyRequests)), code: "pull-failed", says: "limits the rate"},
			{pod: create("broken", refusedImage(n, "broken", http.StatusServiceUnavailable)), code: "pull-failed", says: "server error"},
			{pod: create("closed", lab.Image("localhost:81/shop:1")), code: "pull-failed", says: "cannot connect"},
			{pod: create("short", lab.Image("shop:1")), code: "pull-failed", says: "names no registry"},
			{pod: create("program", runs("absent")), code: "step-failed", says: "not found in the image"},
			{pod: create("folder", runs("/bin")), code: "step-failed", says: "may execute"},
			{pod: create("empty", lab.Image(n.Registry.Add("empty", oci.ImageConfig{Cmd: []string{}}, n.Busybox).Ref)), code: "step-failed", says: "gives a command"},
			{pod: create("nobody", lab.Image(n.Registry.Add("nobody", oci.ImageConfig{User: "ghost"}, n.Busybox).Ref)), code: "step-failed", says: "names a user"},
		} {
			n.WaitExplain(f.pod, f.code+": "+f.says, func(e lab.Explanation) bool {
				return (e.Cause.Code == f.code || f.code == "step-failed" && e.Cause.Code == "retry-loop") && strings.Contains(e.Cause.Summary, f.says)
			})
		}
	})
}

// CRI-O does not end a CNI plugin when its call is cut, and keeps each retry waiting.
func TestCRIOKeepsACutCall(t *testing.T) {
	t.Parallel()
	lab.CRIOPrograms(t)
	n := lab.Start(t, lab.Options{Config: enforcing, Favoured: true})
	pod := n.Pod("web", lab.Label("cut", "RunPodSandbox"))
	hang := n.HangCNI(pod, lab.CNIHang{Once: true})
	n.Create(pod)
	requireCut(t, n, pod, "RunPodSandbox", "cni-hung", deadline)
	n.WaitPodEvent(pod, "CallStillHeld", "was cut", lab.CNIPlugin)
	n.WaitExplain(pod, "a retry", func(e lab.Explanation) bool { return e.Attempts > 1 && e.Cause.Code == "cni-hung" })
	hang.Lift()
	n.Eventually("the pod runs, and nobody is told to restart CRI-O meanwhile", func() error {
		e := n.Explain(pod)
		if strings.Contains(e.Cause.Advice, "restart") {
			t.Fatalf("%+v", e.Cause)
		}
		return check(e.State == "running", "it is %s", e.State)
	})
}

// The guest has systemd's cgroup driver and cgroup v2. "make test-crio-guest" runs this.
func TestCRIOGuest(t *testing.T) {
	lab.CRIOPrograms(t)
	n := lab.StartGuest(t, lab.GuestOptions{Config: "budgets: {RunPodSandbox: 10s}"})
	requireMentions(t, n.Run("sh", "-c", "stat -f -c %T /sys/fs/cgroup; ls /sys/fs/cgroup"), "cgroup2fs", "kubepods.slice")
	before := installAsTheREADMESays(t, n)
	requireMentions(t, n.Run("sh", "-c", "cat /var/lib/kubelet/*.yaml /var/lib/kubelet/*.env"), lab.KubeletLink)
	web, stuck := n.Create(n.Pod("web")), cniWaitsForALock(n)
	n.WaitPodEvent(stuck.pod, "StepOverBudget", stuck.says)
	if err := stuck.explainedBy(n.Explain(stuck.pod).PodReport); err != nil {
		t.Error(err)
	}
	stuck.lift()
	n.WaitRunning(web)

	deaf := deafContainer(n)
	n.Eventually("the container is found in systemd's scope", func() error { return deaf.explainedBy(n.Explain(deaf.pod).PodReport) })
	deaf.lift()

	n.Eventually("the kubelet has the container's statistics", func() error {
		var summary struct {
			Pods []struct {
				PodRef     struct{ Name string }
				Containers []struct{ Memory struct{ WorkingSetBytes int } }
			}
		}
		text := n.Kubectl("get", "--raw", "/api/v1/nodes/"+n.Name+"/proxy/stats/summary")
		err := json.Unmarshal([]byte(text), &summary)
		for _, pod := range summary.Pods {
			if pod.PodRef.Name == web.Name && len(pod.Containers) == 1 && pod.Containers[0].Memory.WorkingSetBytes > 0 {
				return nil
			}
		}
		return errors.Join(err, errors.New(text))
	})
	if metrics := n.Run("bash", "-c", "exec 3<>/dev/tcp/"+strings.Replace(lab.MetricsAddress, ":", "/", 1)+`; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3`); !strings.Contains(metrics, "RunPodSandbox") || regexp.MustCompile(`(?m)ListContainerStats.* [1-9]\d*$`).MatchString(metrics) {
		t.Errorf("want calls through crilens, but none for the statistics, which cAdvisor should give:\n%s", metrics)
	}
	requireMentions(t, n.Run("crilens", "doctor"), "ok    runtime     cri-o", "ok    kubelet", "ok    probes")

	n.Run("crilens", "uninstall")
	requireFiles(t, n, before)
	n.RunPod("after")
}

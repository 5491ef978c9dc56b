package integration

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	// fillsMemory wants 200 MiB, and then exits.
	fillsMemory = "exec dd if=/dev/zero of=/dev/null bs=200M count=1"
	// spins ends by itself, whatever becomes of the test.
	spins = "timeout 200 sh -c 'while :; do :; done'"
)

// limited sets a limit on the pod's first container.
func limited(name corev1.ResourceName, limit string) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{name: resource.MustParse(limit)}
	}
}

func waitSays(n *lab.Node, pod *corev1.Pod, code, says string) lab.Explanation {
	return n.WaitExplain(pod, code+": "+says, func(e lab.Explanation) bool {
		return e.Cause.Code == code && strings.Contains(e.Cause.Summary, says)
	})
}

// shortPod is a pod that lacks a resource, and what explain is to say of it. Its command, if program is set, prints shows.
type shortPod struct {
	pod            *corev1.Pod
	code, says     string
	program, shows string
}

func checkShortPods(t *testing.T, n *lab.Node, pods []shortPod) {
	t.Helper()
	waiting := slices.Clone(pods)
	n.Eventually("each pod has had its own cause", func() error {
		status := n.Status("--all")
		var wrong []error
		waiting = slices.DeleteFunc(waiting, func(p shortPod) bool {
			report, _ := status.Find(p.pod)
			if report.Cause.Code != p.code || !strings.Contains(report.Cause.Summary, p.says) {
				wrong = append(wrong, fmt.Errorf("%s: want %s: %s; got %s: %+v", p.pod.Name, p.code, p.says, report.Step, report.Cause))
				return false
			}
			return true
		})
		return errors.Join(wrong...)
	})
}

func followShortPods(t *testing.T, n *lab.Node, pods []shortPod) {
	t.Helper()
	for _, p := range pods {
		if p.program != "" {
			n.WaitCause(p.pod, p.code)
			requireMentions(t, follow(t, n, p.pod, p.program), p.shows)
		}
	}
}

func lowLimits(n *lab.Node) []shortPod {
	const memory, cpu = corev1.ResourceMemory, corev1.ResourceCPU
	pod := func(name string, options ...lab.PodOption) *corev1.Pod { return n.Create(n.Pod(name, options...)) }
	return []shortPod{
		{pod: pod("sandbox", limited(memory, "100Ki")),
			code: "limit-too-low", says: "sandbox cannot be started within the pod's memory limit of"},
		// The second container has no limit, so the pod has none, and its sandbox starts.
		{pod: pod("runc", limited(memory, "100Ki"), lab.AddContainer("side")),
			code: "limit-too-low", says: "app cannot be started within its memory limit of 100Ki"},
		{pod: pod("killed", limited(memory, "32Mi"), lab.Script("sleep 1; "+fillsMemory)),
			code: "limit-too-low", says: "OOMKilled as it starts, at its memory limit of 32Mi"},
		{pod: pod("exits", limited(memory, "32Mi"), lab.Script("exit 137")), code: "crash-loop", says: "exit code 137"},
		// Both are throttled, but only one waits for what is.
		{pod: pod("throttled", limited(cpu, "30m"), lab.PostStart(lab.Exec("sh", "-c", spins))),
			code: "cpu-starved", says: "own CPU limit of 30m", program: "kubectl", shows: "cpu:30m"},
		{pod: pod("asleep", limited(cpu, "30m"), lab.Script("sleep 3; "+spins), lab.PostStart(lab.Exec("sleep", "300"))), code: "hook-hung"},
	}
}

// checkBusyProcessor has a pod that requests no CPU share one processor with a pod that does.
func checkBusyProcessor(t *testing.T, n *lab.Node) {
	const pinned = `taskset -c "$(awk '/^Cpus_allowed_list/ {print $2+0}' /proc/self/status)" `
	sleeps := n.Create(n.Pod("sleeps", lab.PostStart(lab.Exec("sleep", "100"))))
	starved := n.Create(n.Pod("starved", lab.PostStart(lab.Exec("sh", "-c", pinned+spins))))
	hog := n.Create(n.Pod("hog", lab.Script(pinned+spins), lab.Grace(1), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}
	}))
	spinner := waitSays(n, starved, "cpu-starved", "the node is short of CPU").Cause.Evidence[0].PID
	requireMentions(t, follow(t, n, starved, "top"), "PID")
	n.WaitCause(sleeps, "hook-hung")
	n.Delete(hog)
	if err := n.SignalProcess(spinner, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	n.Delete(starved)
}

// resourceFaults is for the guest, which has cgroup v2 and the systemd driver.
func resourceFaults(t *testing.T, n *lab.Node) {
	checkBusyProcessor(t, n)
	pods := lowLimits(n)
	checkShortPods(t, n, pods)
	followShortPods(t, n, pods)
}

func TestCausesOfLimits(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Kubelet: "podPidsLimit: 40"})
	const forks = "sleep 2; for i in $(seq %d); do sleep 300 & done; wait"
	pods := append(lowLimits(n),
		shortPod{pod: n.Create(n.Pod("forks", lab.Script(fmt.Sprintf(forks, 60)))), code: "limit-too-low", says: "exits as it starts"},
		// By the time that the container is to be restarted, its sidecar has taken nearly all of the pod's PIDs.
		shortPod{pod: n.Create(n.Pod("crowded", lab.Script("exec sleep 4"), lab.Sidecar("pool", "sh", "-c", fmt.Sprintf(forks, 36)))),
			code: "limit-too-low", says: "app cannot be started within the pod's limit of 40 processes", program: "grep", shows: "pids.max:40"},
	)
	milli := n.Create(n.Pod("milli", limited(corev1.ResourceMemory, "128m")))
	lostChild := n.Create(n.Pod("lost-child", initLosesAChild))
	for _, view := range n.Views() {
		checkShortPods(t, view, pods)
		if cause := waitSays(view, milli, "limit-too-low", "memory limit of 128m").Cause; !strings.Contains(cause.Summary+cause.Advice, "milli") {
			t.Errorf("it does not say what m means: %+v", cause)
		}
		requireSays(t, waitSays(view, lostChild, "container-failed", "OOMKilled"), "schema", "48Mi")
	}
	if n.Source() == "proxy" {
		followShortPods(t, n, pods)
	}
}

func TestCausesOfANodeThatIsShort(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets})
	allPods := func(controller, v1, v2, value string) {
		file := "/sys/fs/cgroup/kubepods/" + v2
		if hasCgroupV1(n) {
			file = "/sys/fs/cgroup/" + controller + "/kubepods/" + v1
		}
		n.Run("sh", "-c", fmt.Sprintf("echo %s > %s", value, file))
	}

	// All pods together get less memory than this one's limit.
	allPods("memory", "memory.limit_in_bytes", "memory.max", "64M")
	victim := n.Create(n.Pod("victim", limited(corev1.ResourceMemory, "150Mi"), lab.Script("sleep 1; "+fillsMemory)))
	requireSays(t, waitSays(n, victim, "crash-loop", "OOMKilled"), "the node ran out of memory", "had not reached its memory limit of 150Mi")
	n.Delete(victim)

	checkBusyProcessor(t, n)

	// The runtime, and with it each new shim, plugin and runc, gets a hundredth of a processor.
	limitRuntime(n, "cpu", "cpu.cfs_quota_us=1000", "cpu.max=1000")
	defer limitRuntime(n, "cpu", "cpu.cfs_quota_us=-1", "cpu.max=max")
	slow := n.Create(n.Pod("slow"))
	waitSays(n, slow, "cpu-starved", "a CPU limit that is set on the node")
	requireMentions(t, follow(t, n, slow, "grep"), "nr_throttled")
}

package integration

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// All that runs out here is the test's own: two small tmpfs, a range of addresses, a cgroup and a process's limit.
func TestCauseOfAnExhaustedNode(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, MovedFolders: true})
	root := n.Folders.ContainerdRoot
	const network, leases = "/etc/cni/lab.d/10-lab.conflist", "/var/lib/cni/networks/lab"
	n.Stop(lab.Containerd)
	n.Run("sh", "-ec", `mv "$0" "$0.old"; mkdir "$0"; mount -t tmpfs -o size=48m tmpfs "$0"; cp -a "$0.old/." "$0"`, root)
	n.WriteFile(network, strings.Replace(n.ReadFile(network), "10.88.0.0/16", "10.88.0.0/28", 1))
	n.Start(lab.Containerd)
	old := n.RunPod("old", lab.Grace(1))
	// A snapshot is what the command takes when no crilens answers.
	const snapshot = "--admin-socket=/run/none.sock"

	exhausted := func(t *testing.T, pod *corev1.Pod, path string, says ...string) {
		t.Helper()
		n := n.For(t)
		cause := n.WaitCause(pod, "node-exhausted").Cause
		requireMentions(t, cause.Summary, says...)
		if cause.Evidence[0].Path != path || strings.Contains(cause.Summary, path) {
			t.Errorf("%s belongs in the evidence, and only there: %+v", path, cause)
		}
	}
	seesCalls := n.Source() == "proxy"
	inStatus := func(n *lab.Node, pod *corev1.Pod, says string, flags ...string) {
		n.Eventually("status blames the node for "+pod.Name, func() error {
			status := n.Status(flags...)
			lacks := func(c lab.Cause) bool { return c.Code == "node-exhausted" && strings.Contains(c.Summary, says) }
			if row, _ := status.Find(pod); !lacks(row.Cause) || !slices.ContainsFunc(status.NodeCauses, lacks) || (status.Source == "snapshot") != (len(flags) > 0) {
				return fmt.Errorf("it shows %+v", status)
			}
			return nil
		})
	}

	t.Run("addresses", func(t *testing.T) {
		n := n.For(t)
		n.Run("sh", "-ec", `cd "$0"; for i in $(seq 2 14); do
			[ -e 10.88.0.$i ] || printf '%s\r\neth0' $(echo $i | sha256sum | cut -c-64) > 10.88.0.$i; done; touch -d yesterday 10.*`, leases)
		pod := n.Create(n.Pod("homeless"))
		exhausted(t, pod, leases, "no pod addresses left", "13 of 13", "12 of the leases belong to no sandbox")
		inStatus(n, pod, "12 of the leases", snapshot)
		stale := strings.Fields(follow(t, n, pod, "grep"))
		if len(stale) != 12 || slices.Contains(stale, leases+"/"+n.Get(old).Status.PodIP) {
			t.Fatalf("the command lists %q", stale)
		}
		n.ForceDelete(pod)
		n.Run(append([]string{"rm"}, stale...)...)
	})

	t.Run("PIDs", func(t *testing.T) {
		n := n.For(t)
		pods := "/sys/fs/cgroup/kubepods"
		if hasCgroupV1(n) {
			pods = "/sys/fs/cgroup/pids/kubepods"
		}
		n.Run("sh", "-c", `echo 2 > "$0/pids.max"`, pods) // those of the pod that runs
		defer n.Run("sh", "-c", `echo max > "$0/pids.max"`, pods)
		pod := n.Create(n.Pod("forkless"))
		exhausted(t, pod, pods+"/pids.max", "no PIDs left for all pods")
		requireMentions(t, follow(t, n, pod, "ps"), "containerd")
		n.ForceDelete(pod)
	})

	t.Run("inodes", func(t *testing.T) {
		n := n.For(t)
		n.Run("sh", "-ec", "mkdir /run/litter; cd /run/litter; seq 2000 | xargs touch")
		fillRun(t, n)
		defer litter(n, "/run", `while true > $$.$i; do i=$((i+1)); done`)()
		pod := n.Create(n.Pod("late"))
		effect := "no sandbox can be made"
		if seesCalls {
			effect = "RunPodSandbox fails"
		}
		exhausted(t, pod, "/run", effect, "no inodes left for the runtime's state")
		inStatus(n, pod, "no inodes left")
		first, _, _ := strings.Cut(follow(t, n, pod, "du"), "\n")
		requireMentions(t, first, "/run/litter")
		n.ForceDelete(pod)
	})

	t.Run("space", func(t *testing.T) {
		n := n.For(t)
		puller := n.RunPod("puller")
		sweep := litter(n, root, `cat /dev/zero >> file`)
		n.Debug(puller, "debug", n.NewImage("large", registry.RandomLayer(1<<20)).Ref)
		n.Delete(old)
		exhausted(t, old, root, "has exited, but the runtime cannot record that", "no space left for the runtime's images")
		if seesCalls { // nothing else shows the start of an ephemeral container
			exhausted(t, puller, root, "PullImage fails", "no space left")
		}
		inStatus(n, old, "no space left", snapshot)
		requireMentions(t, follow(t, n, old, "du"), root+"/litter")
		if seesCalls { // a node is stalled only if a start is held up
			n.WaitNodeEvent("NodeStalled", "node-exhausted", "no space left")
		}
		sweep()
		n.Eventually("the node has room again", func() error {
			if causes := n.Status().NodeCauses; len(causes) > 0 {
				return fmt.Errorf("it has %+v", causes)
			}
			return nil
		})
	})

	t.Run("descriptors", func(t *testing.T) {
		n := n.For(t)
		runtime := fmt.Sprint(n.PID(lab.Containerd))
		limit := strings.TrimSpace(n.Run("prlimit", "--pid", runtime, "--nofile", "--output=SOFT", "--noheadings"))
		defer n.Run("prlimit", "--pid", runtime, "--nofile="+limit+":")
		n.Run("sh", "-ec", `free=0; while [ -L /proc/$0/fd/$free ]; do free=$((free+1)); done; prlimit --pid $0 --nofile=$free:`, runtime)
		pod := n.Create(n.Pod("fileless"))
		exhausted(t, pod, "/proc/"+runtime+"/limits", "no file descriptors left for the runtime")
		requireMentions(t, follow(t, n, pod, "ls"), "meta.db")
	})
}

// litter fills a small filesystem by a script that it runs in a folder there. Until sweep is called, it also takes
// whatever the runtime gives back.
func litter(n *lab.Node, mount, script string) (sweep func()) {
	folder := mount + "/litter"
	n.Run("sh", "-c", `mkdir -p "$0" && cd "$0" && { `+script+`; true; }`, folder)
	pid := n.Spawn("sh", "-c", `cd "$0" && while sleep 0.5; do `+script+`; done 2> /dev/null`, folder)
	return func() {
		_ = n.SignalProcess(pid, syscall.SIGKILL)
		n.WaitExited(pid)
		n.Run("rm", "-r", folder)
	}
}

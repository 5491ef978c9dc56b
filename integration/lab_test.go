package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// The tests in this file check the lab itself, with no crilens in the path: a fault that did not bite would let other
// tests pass for the wrong reason.

func TestLabFaultHoldsAStartUntilLifted(t *testing.T) {
	t.Parallel()
	hit := func(f *lab.Fault) (func(), func()) { return func() { f.WaitHit() }, f.Lift }
	for name, set := range map[string]func(n *lab.Node, pod *corev1.Pod) (struck, lift func()){
		"CNI sleeps": func(n *lab.Node, pod *corev1.Pod) (func(), func()) { return hit(n.HangCNI(pod, lab.CNIHang{})) },
		"CNI waits for a lock": func(n *lab.Node, pod *corev1.Pod) (func(), func()) {
			return hit(n.HangCNI(pod, lab.CNIHang{Lock: true}))
		},
		"CNI waits for a child": func(n *lab.Node, pod *corev1.Pod) (func(), func()) {
			return hit(n.HangCNI(pod, lab.CNIHang{ChildSurvives: true}))
		},
		"runc": func(n *lab.Node, pod *corev1.Pod) (func(), func()) {
			return hit(n.HangRunc(pod, lab.RuncHang{Verb: "start", Container: lab.App}))
		},
		"dead mount": func(n *lab.Node, pod *corev1.Pod) (func(), func()) {
			mount := n.DeadMount()
			lab.HostPath("data", mount.Path)(pod)
			return func() { n.WaitPodEvent(pod, "Pulled") }, mount.Lift
		},
		"stalled pull": func(n *lab.Node, pod *corev1.Pod) (func(), func()) {
			image := n.StalledImage("app")
			lab.Image(image.Ref)(pod)
			return func() { n.WaitStalled(image) }, image.Lift
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := lab.SharedWithoutCrilens(t)
			pod := n.Pod("held")
			struck, lift := set(n, pod)
			n.Create(pod)
			struck()
			n.RunPod("bystander")
			if phase := n.Get(pod).Status.Phase; phase != corev1.PodPending {
				t.Fatalf("the pod is %s in spite of the fault", phase)
			}
			lift()
			n.WaitRunning(pod)
		})
	}
}

func TestLabFaultHoldsAStopUntilLifted(t *testing.T) {
	t.Parallel()
	for name, set := range map[string]func(*lab.Node, *corev1.Pod) *lab.Fault{
		"CNI":           func(n *lab.Node, pod *corev1.Pod) *lab.Fault { return n.HangCNI(pod, lab.CNIHang{OnDel: true}) },
		"stopped shim":  (*lab.Node).StopShim,
		"frozen cgroup": (*lab.Node).FreezeCgroup,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := lab.SharedWithoutCrilens(t)
			pod := n.RunPod("held", lab.Grace(1))
			fault := set(n, pod)
			n.Delete(pod)
			// Under cgroup v2, SIGKILL ends a frozen task.
			if !strings.HasPrefix(fault.Path, "/sys/fs/cgroup/kubepods") {
				n.Throughout(6*time.Second, "the pod is there", func() error { n.Get(pod); return nil })
			}
			fault.Lift()
			n.WaitGone(pod)
		})
	}
}

func TestLabRegistryThrottlesAndCounts(t *testing.T) {
	t.Parallel()
	n := lab.SharedWithoutCrilens(t)
	layer := registry.RandomLayer(3 << 20)
	image := n.NewImage("app", layer)
	image.Throttle(1 << 20)
	began := time.Now()
	n.Pull(image.Ref)
	if took := time.Since(began); took < 2500*time.Millisecond {
		t.Errorf("3 MiB at 1 MiB/s took %s", took)
	}
	if image.Sent() != layer.Size() {
		t.Errorf("sent %d bytes of a layer of %d", image.Sent(), layer.Size())
	}
}

func TestLabVolumeGetsItsFSGroup(t *testing.T) {
	t.Parallel()
	n := lab.SharedWithoutCrilens(t)
	volume := n.NewLocalVolume(3000)
	before := volume.OwnedShare()
	n.RunPod("db", volume.WithFSGroup("data"))
	if after := volume.OwnedShare(); before != 0 || after != 1 {
		t.Errorf("the owned share went from %v to %v, want from 0 to 1", before, after)
	}
}

func TestLabOptions(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{WithoutCrilens: true, MovedFolders: true, Controllers: true, Kubelet: "maxPods: 17"})
	pod := n.RunPod("scheduled", func(pod *corev1.Pod) { pod.Spec.NodeName = "" })
	id := n.WaitContainer(pod, lab.App)
	n.Run("test", "-d", n.Folders.ContainerdState+"/io.containerd.runtime.v2.task/k8s.io/"+id)
	n.Run("test", "-d", n.Folders.KubeletRoot+"/pods/"+string(pod.UID))
	if got := n.Kubectl("get", "node", lab.NodeName, "-o", "jsonpath={.status.capacity.pods}"); got != "17" {
		t.Errorf("the node takes %s pods, want 17", got)
	}
	for _, component := range []lab.Component{lab.Containerd, lab.Kubelet} {
		n.Stop(component)
		n.Start(component)
	}
	n.RunPod("later")
}

// A killed keeper is the worst case: nobody is left to clean up, and a frozen task keeps the node from dying.
func TestLabSweepsWhatAKilledRunLeft(t *testing.T) {
	t.Parallel()
	live, dead := lab.StartMachine(t), lab.StartMachine(t)
	pid, err := dead.Spawn("/dev/null", nil, "sleep", "999")
	if err != nil {
		t.Fatal(err)
	}
	if freezer := dead.Path("/sys/fs/cgroup/freezer"); exists(freezer) {
		if err := errors.Join(
			os.Mkdir(freezer+"/cold", 0o755),
			dead.Command(t.Context(), "sh", "-c", fmt.Sprintf("echo %d >/sys/fs/cgroup/freezer/cold/cgroup.procs", pid)).Run(),
			os.WriteFile(freezer+"/cold/freezer.state", []byte("FROZEN"), 0),
		); err != nil {
			t.Fatal(err)
		}
	}
	traces := append(dead.Cgroups(), dead.Dir)
	if err := syscall.Kill(dead.KeeperPID, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	_ = dead.Close()

	next := lab.StartMachine(t)
	traces = append(append(traces, next.Cgroups()...), next.Dir)
	if err := next.Close(); err != nil {
		t.Fatal(err)
	}
	// Another test's boot may have begun the sweep first.
	deadline := time.Now().Add(lab.Patience)
	for _, path := range traces {
		for ; exists(path); time.Sleep(100 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("%s was left behind", path)
			}
		}
	}
	if err := live.Command(t.Context(), "true").Run(); err != nil || !exists(live.Dir) {
		t.Errorf("the sweep harmed a live machine: %v", err)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

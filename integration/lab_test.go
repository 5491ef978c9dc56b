package integration

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// The tests in this file check the lab itself, with no crilens in the path: a fault that did not bite would let other
// tests pass for the wrong reason.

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

package integration

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// Each deadline is far above what its step takes, so that any cut is a wrong one.
const healthyConfig = `enforce:
  pullStall: 30s
  deadlines: {RunPodSandbox: 2m, PullImage: 5m, CreateContainer: 1m, PostStartHook: 2m, StopContainer: 1m, StopPodSandbox: 1m}`

// TestEventfulHealthyNodeGetsNoWarning plays one seed, or the seeds from 1 to CRILENS_HEALTHY_SEEDS.
func TestEventfulHealthyNodeGetsNoWarning(t *testing.T) {
	t.Parallel()
	seeds, err := strconv.ParseUint(cmp.Or(os.Getenv("CRILENS_HEALTHY_SEEDS"), "1"), 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed+1), func(t *testing.T) {
			t.Parallel()
			playHealthyNode(t, lab.Start(t, lab.Options{Config: healthyConfig, Diskless: true, StockStatistics: true}), rand.New(rand.NewPCG(seed+1, 0)))
		})
	}
}

func playHealthyNode(t *testing.T, n *lab.Node, random *rand.Rand) {
	seconds := func(most int) int64 { return 1 + random.Int64N(int64(most)) }
	sleep := func(most int) *corev1.LifecycleHandler { return lab.Exec("sleep", fmt.Sprint(seconds(most))) }
	slowImage := func(name string) string {
		image := n.NewImage(name, registry.RandomLayer(int(seconds(3))<<20))
		image.Throttle(512 << 10)
		return image.Ref
	}
	kinds := []func(name string) lab.PodOption{
		func(string) lab.PodOption { return lab.Volume("scratch", corev1.VolumeSource{}) },
		func(string) lab.PodOption { return lab.PostStart(sleep(4)) },
		func(string) lab.PodOption { return lab.PreStop(sleep(4)) },
		func(string) lab.PodOption {
			return lab.PreStop(&corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: seconds(4)}})
		},
		func(string) lab.PodOption { return lab.InitContainer("setup", sleep(3).Exec.Command...) },
		func(string) lab.PodOption { return lab.Sidecar("mesh") },
		func(string) lab.PodOption { return lab.Script("trap 'sleep 2; exit' TERM; sleep 9999 & wait") },
		func(name string) lab.PodOption { return lab.Image(slowImage(name)) },
	}
	restart := func(c lab.Component) func() {
		return func() {
			n.Stop(c)
			time.Sleep(time.Duration(random.Int64N(int64(2 * time.Second))))
			n.Start(c)
		}
	}
	debugged := n.RunPod("debugged")
	disturbances := []func(){
		restart(lab.Runtime), restart(lab.Kubelet), restart(lab.Crilens),
		func() { n.Run("crilens", "reload", "--force") },
		func() { n.Debug(debugged, "debugger", slowImage("tools")) },
	}

	// Each round is a step of a rollout: new pods come, the oldest go, and something restarts meanwhile.
	var pods []*corev1.Pod
	deleted := 0
	for _, i := range random.Perm(len(disturbances)) {
		for range 2 {
			name := fmt.Sprint("web-", len(pods))
			pods = append(pods, n.Create(n.Pod(name, kinds[random.IntN(len(kinds))](name), lab.Grace(20))))
		}
		for ; deleted < len(pods)-4; deleted++ {
			n.Delete(pods[deleted])
		}
		time.Sleep(time.Duration(random.Int64N(int64(3 * time.Second))))
		disturbances[i]()
		requireNothingHung(t, n)
	}
	for _, pod := range pods[deleted:] {
		n.Delete(n.WaitRunning(pod))
	}
	for _, pod := range pods {
		n.WaitGone(pod)
	}
	n.Eventually("crilens shows no step", func() error { return nothingGoingOn(n.Status()) })

	// The log also has the warnings that an observer had no time to write as events.
	for line := range strings.Lines(n.Log(lab.Crilens)) {
		if strings.Contains(line, "level=WARN") && strings.Contains(line, " reason=") {
			t.Errorf("crilens warned: %s", line)
		}
	}
}

func requireNothingHung(t *testing.T, n *lab.Node) {
	t.Helper()
	for _, pod := range n.Status().Pods {
		if strings.HasSuffix(pod.Cause.Code, "-hung") {
			t.Errorf("a healthy pod shows as %+v", pod)
		}
	}
}

package integration

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// footprint is what the relay and the observer use together.
type footprint struct{ threads, descriptors, heapKiB int }

func TestManyPodsOnADeadMount(t *testing.T) {
	t.Parallel()
	pods, hold, starts, long := 6, 9*time.Second, 1, os.Getenv("CRILENS_LAB_LONG") != ""
	if long {
		pods, hold, starts = 50, 10*time.Minute, 15
	}
	n := lab.Start(t, lab.Options{Config: lab.ShortBudgets, Diskless: true})
	observer := n.PID(lab.Observer)
	before := medianStart(t, n, "before", starts)

	// A slow pull has the observer open all the connections that it keeps.
	image := n.StalledImage("first")
	pulling := n.Create(n.Pod("pulling", lab.Image(image.Ref)))
	n.WaitExplain(pulling, "a download", func(e lab.Explanation) bool { return e.Progress.Done > 0 })
	image.Lift()
	n.WaitRunning(pulling)

	mount := n.DeadMount()
	stick := func(i int) *corev1.Pod {
		return n.Create(n.Pod(fmt.Sprint("stuck-", i), lab.HostPath("data", mount.Path)))
	}
	n.WaitCause(stick(0), "mount-blocked")
	withOnePod := highestUsage(n.Usage).Observer
	for i := 1; i < pods; i++ {
		stick(i)
	}
	allBlocked := func() error {
		causes := n.Status().NodeCauses
		blocked := slices.DeleteFunc(n.Status().Pods, func(p lab.PodReport) bool { return p.Cause.Code != "mount-blocked" })
		if len(blocked) != pods || len(causes) != 1 || causes[0].Code != "mount-blocked" {
			return fmt.Errorf("%d pods are, and the node has %+v", len(blocked), causes)
		}
		return nil
	}
	n.Eventually("all pods, and the node once, are mount-blocked", allBlocked)
	n.WaitNodeEvent("NodeStalled", "does not answer")

	// A read that is stuck on the mount holds a goroutine and its thread. Only the heap may grow with the pods.
	const heapPerPod = 128 << 10
	waitObserverBackAt(t, n, "with one pod", withOnePod, pods*heapPerPod)
	// Each status is an inspection of all the pods, and none may leave anything behind.
	const inspections, heapSlack = 30, 96 << 10
	withAllPods := highestUsage(n.Usage).Observer
	for range inspections {
		n.Status()
	}
	waitObserverBackAt(t, n, fmt.Sprint(inspections, " inspections earlier"), withAllPods, heapSlack)

	// The peak of the first and the last third, as the heap rises and falls between collections.
	var peaks [3]footprint
	spent := processorTime(t, n, observer)
	for i := range peaks {
		for began := time.Now(); time.Since(began) < hold/3; time.Sleep(time.Second) {
			now, peak := footprintOf(t, n, n.PID(lab.Crilens), observer), &peaks[i]
			*peak = footprint{max(peak.threads, now.threads), max(peak.descriptors, now.descriptors), max(peak.heapKiB, now.heapKiB)}
		}
		if err := allBlocked(); err != nil {
			t.Errorf("not all pods are still mount-blocked: %v", err)
		}
	}
	busy := processorTime(t, n, observer) - spent
	during := medianStart(t, n, "during", starts)
	t.Logf("%d pods for %s: peaks by third %+v; the observer took %s of CPU; a healthy pod starts in %s, and did in %s",
		pods, hold, peaks, busy, during, before)

	// Go adds a thread now and then and ends none. One for each pod, or for each look, would be many more.
	if first, last := peaks[0], peaks[2]; last.threads > first.threads+5 || last.descriptors > first.descriptors+pods {
		t.Errorf("crilens grew from %+v to %+v", first, last)
	}
	if events := n.NodeEvents().Reason("NodeStalled").Mentioning("mount-blocked"); len(events) != 1 {
		t.Errorf("want one NodeStalled event, got:\n%s", events)
	}
	// Only the long form has samples enough for these.
	if long && (peaks[2].heapKiB > peaks[0].heapKiB*5/4 || during > before*3/2) {
		t.Error("crilens's memory grew by more than a quarter, or a healthy start by more than a half")
	}
}

func waitObserverBackAt(t *testing.T, n *lab.Node, when string, before lab.Usage, heapSlack int) {
	t.Helper()
	var now lab.Usage
	n.Eventually("the observer holds no more than "+when, func() error {
		if now = n.Usage().Observer; now.PID != before.PID || now.Exceeds(before, heapSlack) {
			return fmt.Errorf("process %d had %s, and process %d has %s", before.PID, before, now.PID, now)
		}
		return nil
	})
	t.Logf("the observer has %s; %s: %s", now, when, before)
}

// medianStart is the time from a pod's creation until the runtime has its container running.
func medianStart(t *testing.T, n *lab.Node, name string, count int) time.Duration {
	t.Helper()
	took := make([]time.Duration, count)
	for i := range took {
		began := time.Now()
		pod := n.Create(n.Pod(fmt.Sprint(name, "-", i)))
		n.WaitContainer(pod, lab.App)
		took[i] = time.Since(began)
		n.Delete(pod)
	}
	slices.Sort(took)
	t.Logf("starts %s: from %s to %s, at a load average of %s", name, took[0], took[count-1], strings.Fields(n.ReadFile("/proc/loadavg"))[0])
	return took[count/2]
}

func footprintOf(t *testing.T, n *lab.Node, pids ...int) (sum footprint) {
	t.Helper()
	for _, pid := range pids {
		dir := fmt.Sprint("/proc/", pid)
		descriptors, err := os.ReadDir(n.Machine.Path(dir + "/fd"))
		if err != nil {
			t.Fatal(err)
		}
		sum.descriptors += len(descriptors)
		status := strings.Fields(n.ReadFile(dir + "/status"))
		for key, total := range map[string]*int{"Threads:": &sum.threads, "RssAnon:": &sum.heapKiB} {
			value, err := strconv.Atoi(status[slices.Index(status, key)+1])
			if err != nil {
				t.Fatal(err)
			}
			*total += value
		}
	}
	return sum
}

func processorTime(t *testing.T, n *lab.Node, pid int) time.Duration {
	t.Helper()
	const utime = 11 // counted from after the name
	const tick = 10 * time.Millisecond
	_, stat, _ := strings.Cut(n.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	var user, system int
	if _, err := fmt.Sscan(strings.Join(strings.Fields(stat)[utime:], " "), &user, &system); err != nil {
		t.Fatal(err)
	}
	return time.Duration(user+system) * tick
}

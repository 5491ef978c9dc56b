package integration

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/scripted"
)

// fullScale is set by make soak. Without it, these tests are small and time nothing.
var fullScale = os.Getenv("CRILENS_LAB_FULL_SCALE") != ""

func scaled(small, full int) int {
	if fullScale {
		return full
	}
	return small
}

func TestScaleLifecyclesLeaveMemoryFlat(t *testing.T) {
	t.Parallel()
	scripted.Run(t, "", func(n *scripted.Node) {
		live := func(count int) {
			n.Must(inParallel(16, count, func(i int) error {
				pod := n.Pod("churn", fmt.Sprint("pod-", i), lab.Label("app", "churn"))
				if i%10 == 0 { // it never gets a sandbox, and is deleted
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					if pod.Do(n.Runtime.With(ctx, scripted.Fail("no addresses left")), scripted.Birth...) == nil {
						return errors.New("a scripted failure did not reach the caller")
					}
					return pod.Do(ctx, (*scripted.Pod).Delete, (*scripted.Pod).Remove)
				}
				return pod.Do(t.Context(), slices.Concat(scripted.Birth, scripted.Death)...)
			}))
			waitNothingGoingOn(n)
		}
		live(1000) // grows the tables to the size that churn needs
		count := scaled(2000, 100_000)
		requireNoLeak(t, n, fmt.Sprint(count, " pods"), func() { live(count) })
		t.Logf("the observer missed %.0f calls", n.Metrics().Sum("crilens_dropped_total", "kind=calls"))
	})
}

func TestScaleHangingCallsLeaveMemoryFlat(t *testing.T) {
	t.Parallel()
	hangCalls(t, scaled(40, 10_000), "")
}

// A small leak shows only with more calls. Their pods' events would queue behind the client's rate limit, and fill the
// heap as a leak does.
func TestHundredsOfHangingCallsLeaveMemoryFlat(t *testing.T) {
	t.Parallel()
	hangCalls(t, 400, "events: {pod: false}")
}

// hangCalls has that many calls hang at once and then end, in rounds that must leave nothing behind.
func hangCalls(t *testing.T, count int, config string) {
	scripted.Run(t, "budgets: {RunPodSandbox: 1s, PullImage: 1s, defaultCall: 1s}\n"+config, func(n *scripted.Node) {
		probed := n.Pod("hang", "probed")
		n.Must(probed.Do(t.Context(), scripted.Birth...))
		// The rest of each life is lived a few pods at a time.
		seats := make(chan struct{}, 16)
		finish := func(pod *scripted.Pod, from int) error {
			seats <- struct{}{}
			defer func() { <-seats }()
			return pod.Do(t.Context(), slices.Concat(scripted.Birth[from:], scripted.Death)...)
		}
		// A quarter each: sandboxes and pulls of as many pods, probes of one pod, and calls about no known pod.
		call := func(ctx context.Context, i int) error {
			pod := n.Pod("hang", fmt.Sprint("pod-", i), lab.Image(fmt.Sprint("registry.test/image-", i)))
			switch i % 4 {
			case 0:
				return errors.Join(pod.Do(ctx, scripted.Birth[:2]...), finish(pod, 2))
			case 1:
				return errors.Join(pod.Do(t.Context(), scripted.Birth[:2]...), pod.Pull(ctx), finish(pod, 3))
			case 2:
				return probed.Probe(ctx)
			}
			_, err := n.CRI.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: pod.Name})
			return err
		}
		round := func() {
			gate, done := scripted.NewGate(), make(chan error)
			held := n.Runtime.With(t.Context(), gate.Hold)
			go func() { done <- inParallel(count, count, func(i int) error { return call(held, i) }) }()
			for _, method := range []string{"RunPodSandbox", "PullImage", "ExecSync", "ContainerStatus"} {
				n.WaitMetric(count/4, "crilens_calls_in_flight", "method="+method)
			}
			n.WaitMetric(count/4, "crilens_stuck_pods", "step=RunPodSandbox")
			n.WaitMetric(count/4, "crilens_stuck_pods", "step=PullImage")
			n.Must(n.Pod("hang", "bystander").Do(t.Context(), slices.Concat(scripted.Birth, scripted.Death)...))
			if fullScale {
				time.Sleep(15 * time.Second) // until each step has had its first events
				early, late := leanestUsage(n), leanestUsage(n)
				t.Logf("with %d calls hanging: %s\n15s later: %s", count, early, late)
				if heapOf(late) > heapOf(early)+2*flatHeap {
					t.Error("the heap grows while calls hang")
				}
			}
			gate.Open()
			n.Must(<-done)
			waitNothingGoingOn(n)
		}
		// Go keeps the descriptor of each goroutine that there ever was at once, and the room in its maps.
		round()
		requireNoLeak(t, n, fmt.Sprint(count, " hanging calls"), round)
	})
}

func TestScaleStuckPodsShareOnePassOverProc(t *testing.T) {
	t.Parallel()
	scripted.Run(t, "budgets: {RunPodSandbox: 1s}", func(n *scripted.Node) {
		reads := countProcReads(t, n)
		stick := func(count int) (cpu time.Duration, heap int) {
			rest := restingUsage(n) // with the history of the pods before these
			gate, done := scripted.NewGate(), make(chan error)
			cpuBefore, looksBefore, readsBefore, began := cpuOf(n, rest), n.Runtime.Looks.Load(), reads(), time.Now()
			go func() {
				done <- inParallel(count, count, func(i int) error {
					pod := n.Pod("stuck", fmt.Sprint("pod-", i))
					return errors.Join(pod.Do(n.Runtime.With(t.Context(), gate.HoldInCNI(pod)), scripted.Birth[:2]...),
						pod.Do(t.Context(), slices.Concat(scripted.Birth[2:], scripted.Death)...))
				})
			}()
			n.WaitMetric(count, "crilens_stuck_pods", "cause=cni-hung")
			named := time.Since(began)
			// Each status is one more inspection. With these, a second pass in each is far beyond the allowance below.
			for range scaled(5, 0) {
				_, err := n.Status()
				n.Must(err)
			}
			if fullScale {
				time.Sleep(40*time.Second - time.Since(began))
			}
			cpu = cpuOf(n, rest) - cpuBefore
			stuck := n.Usage()
			if fullScale {
				stuck = leanestUsage(n)
			}
			// A look that was under way at the start has its pass counted, but not itself.
			read, looked := reads(), n.Runtime.Looks.Load()-looksBefore
			for kind := range read {
				read[kind] -= readsBefore[kind]
			}
			// There is no kubelet here, so crilens also searches the processes' names for one, twice a second.
			searches := min(read["/proc/PID/comm"], int64(2*time.Since(began).Seconds())+1)
			read["/proc"], read["/proc/PID/comm"] = read["/proc"]-searches, read["/proc/PID/comm"]-searches
			for kind, times := range read {
				if times > looked+int64(time.Since(began)/time.Second)/10+1 {
					t.Errorf("%d looks at %d pods opened %s %d times", looked, count, kind, times)
				}
			}
			if read["/proc"] == 0 || read["/proc/PID/stat"] == 0 {
				t.Errorf("no pass over /proc was seen: %v", read)
			}
			heap = heapOf(stuck) - heapOf(rest)
			t.Logf("%d pods: all named after %.1fs; %d looks, reads %v, %s of CPU, %.1f MiB more heap",
				count, named.Seconds(), looked, read, cpu, float64(heap)/(1<<20))
			gate.Open()
			n.Must(<-done)
			waitNothingGoingOn(n)
			return cpu, heap
		}
		cpu, heap := stick(scaled(30, 110))
		if !fullScale {
			return
		}
		// Tables double as they fill, so the heap may be a step ahead of the pods.
		if tenfoldCPU, tenfoldHeap := stick(1100); tenfoldCPU > 10*cpu || tenfoldHeap > 10*heap+flatHeap {
			t.Errorf("ten times the pods take %.1f times the CPU and %.1f times the heap",
				float64(tenfoldCPU)/float64(cpu), float64(tenfoldHeap)/float64(heap))
		}
	})
}

// countProcReads counts how often /proc is opened, and each file of an idle process, which a pass opens at most once.
func countProcReads(t *testing.T, n *scripted.Node) (counts func() map[string]int64) {
	idle := exec.CommandContext(t.Context(), "sleep", "86400")
	n.Must(idle.Start())
	watch, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	n.Must(err)
	// The closes keep the kernel from merging one open with the next.
	top, err := unix.InotifyAddWatch(watch, "/proc", unix.IN_OPEN|unix.IN_CLOSE)
	n.Must(err)
	_, err = unix.InotifyAddWatch(watch, fmt.Sprint("/proc/", idle.Process.Pid), unix.IN_OPEN|unix.IN_CLOSE)
	n.Must(err)
	var mu sync.Mutex
	opened := map[string]int64{}
	go func() {
		events := bufio.NewReader(os.NewFile(uintptr(watch), "inotify"))
		for event := new(unix.InotifyEvent); binary.Read(events, binary.NativeEndian, event) == nil; {
			name := make([]byte, event.Len)
			if _, err := io.ReadFull(events, name); err != nil {
				return
			}
			mu.Lock()
			switch {
			case event.Mask&unix.IN_OPEN == 0:
			case int(event.Wd) != top:
				opened["/proc/PID/"+unix.ByteSliceToString(name)]++
			case len(name) == 0:
				opened["/proc"]++
			}
			mu.Unlock()
		}
	}()
	return func() map[string]int64 {
		mu.Lock()
		defer mu.Unlock()
		return maps.Clone(opened)
	}
}

// cpuOf is the CPU time that both processes have used.
func cpuOf(n *scripted.Node, u lab.Usages) (total time.Duration) {
	for _, pid := range []int{u.Relay.PID, u.Observer.PID} {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		n.Must(err)
		var user, system int
		_, err = fmt.Sscan(strings.Join(strings.Fields(string(stat))[13:15], " "), &user, &system)
		n.Must(err)
		total += time.Duration(user+system) * 10 * time.Millisecond
	}
	return total
}

// inParallel calls do for each number below count, on that many workers, each of which stops at its first error.
func inParallel(workers, count int, do func(i int) error) error {
	var next atomic.Int64
	var running sync.WaitGroup
	errs := make([]error, workers)
	for w := range workers {
		running.Go(func() {
			for i := int(next.Add(1)) - 1; i < count && errs[w] == nil; i = int(next.Add(1)) - 1 {
				errs[w] = do(i)
			}
		})
	}
	running.Wait()
	return errors.Join(errs...)
}

func waitNothingGoingOn(n *scripted.Node) {
	n.Eventually("status shows nothing going on", func() error {
		status, err := n.Status()
		return errors.Join(err, nothingGoingOn(status))
	})
}

func nothingGoingOn(status lab.Status) error {
	if len(status.Pods)+len(status.NodeCauses) > 0 {
		return fmt.Errorf("it shows %d pods: %+v, and for the node %+v", len(status.Pods), status.Pods[:min(len(status.Pods), 3)], status.NodeCauses)
	}
	return nil
}

// Package lab runs a real Kubernetes node for tests: etcd, the API server, the kubelet, containerd, runc, CNI plugins,
// a registry and Jaeger, in private namespaces. docs/contributing.md shows how to write a test on it.
//
// A method of Node fails the test rather than returning an error, so call it from the test's own goroutine.
package lab

import (
	"flag"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// T is the part of testing.T that the lab uses. The demo is not a test, and has its own.
type T interface {
	Helper()
	Name() string
	// Output takes the background of a failure, which tools/testlog.awk leaves out of its summary.
	Output() io.Writer
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// ShortBudget is the budget of every step on the Shared node.
const ShortBudget = 5 * time.Second

// ShortBudgets is the config of the Shared node, for a private node to start from.
const ShortBudgets = `budgets:
  defaultCall: 5s
  RunPodSandbox: 5s
  PullImage: 5s
  StopContainer: 5s
  PostStartHook: 5s
  VolumeSetup: 5s
  VolumeTeardown: 5s
  PullQueue: 5s
  InitContainer: 5s
  KubeletWait: 5s
`

// Shared returns a node with crilens, ShortBudgets and Jaeger, which other tests use at the same time. Keep to faults
// of one pod there: a shared node refuses those that would disturb its other users. Its pulls are parallel.
func Shared(t T) *Node {
	t.Helper()
	return short.join(t, Options{Config: ShortBudgets, Jaeger: true})
}

// SharedDefaults is like Shared, with crilens's default budgets and no Jaeger.
func SharedDefaults(t T) *Node {
	t.Helper()
	return defaults.join(t, Options{})
}

// SharedWithoutCrilens is like Shared, on a node that never ran the proxy. The crilens command is there.
func SharedWithoutCrilens(t T) *Node {
	t.Helper()
	return direct.join(t, Options{WithoutCrilens: true})
}

// Start returns a Ready node that is the test's alone, and ends with it.
func Start(t T, options Options) *Node {
	t.Helper()
	requireRoot(t)
	takeSeat(t)
	n := boot(t, options)
	t.Cleanup(func() {
		seats.charge(t.Name(), n.Machine.ProcessorTime())
		if err := n.close(); err != nil {
			t.Errorf("ending the node: %v", err)
		}
	})
	return n.For(t)
}

// Main runs a package's tests and then ends the shared nodes. Call it from TestMain. Tests whose names begin with
// one of first get their seats before the others, in that order.
func Main(m *testing.M, first ...string) int {
	seats.first = first
	// Seats limit the load. A test that waits for one must not keep others from starting, as it would under
	// the default of one test for each core.
	_ = flag.Set("test.parallel", "1000")
	status := m.Run()
	seats.printSlowest(os.Stdout, setting("CRILENS_LAB_SLOWEST", 15))
	if count := skipped.Load(); count > 0 {
		fmt.Printf("SKIPPED %d node tests, which need root: sudo -E env PATH=\"$PATH\" make test-node\n", count)
	}
	for _, shared := range []*sharedNode{&short, &defaults, &direct} {
		if shared.node == nil {
			continue
		}
		if err := shared.node.close(); err != nil {
			fmt.Fprintln(os.Stderr, "ending a shared node:", err)
			status = 1
		}
	}
	return status
}

var skipped atomic.Int64

func requireRoot(t T) {
	t.Helper()
	switch {
	case os.Geteuid() == 0:
	case os.Getenv("CI") == "true":
		t.Fatalf("a lab node needs root, and under CI no node test may be skipped")
	default:
		skipped.Add(1)
		t.Skipf("a lab node needs root")
	}
}

var short, defaults, direct sharedNode

type sharedNode struct {
	mu   sync.Mutex
	node *Node
}

func (s *sharedNode) join(t T, options Options) *Node {
	t.Helper()
	requireRoot(t)
	takeSeat(t)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.node == nil {
		// One test's stalled pull must not hold up another's.
		options.ParallelPulls, options.MaxConcurrentDownloads = true, 64
		s.node = boot(t, options)
		s.node.shared = true
		s.node.check(s.node.Machine.Favour(3), "giving the node the shares of several tests")
	}
	return s.node.For(t)
}

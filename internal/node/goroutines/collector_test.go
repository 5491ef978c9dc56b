package goroutines

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/node/goroutines/testdata/devicemanager"
	"github.com/crilens/crilens/internal/node/goroutines/testdata/kubelet"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// node is an inspection whose kubelet is the test's own process.
type node struct {
	evidence.Inspection
	done chan struct{}
	lock sync.Mutex
}

var lastUID int

func newNode(t testing.TB) *node {
	n := &node{done: make(chan struct{})}
	n.Node = &evidence.Node{Host: evidence.NodeHost{Kubelet: evidence.Process{PID: os.Getpid(), Name: "kubelet"}}}
	t.Cleanup(func() { close(n.done) })
	return n
}

func (n *node) add(sync func(*kubelet.Pod)) (uid string) {
	lastUID++
	uid = fmt.Sprintf("%08x-0000-4000-8000-000000000000", lastUID<<20)
	kubelet.Start(kubelet.Pod{UID: uid, Image: "shop/web:1", Sync: sync, Done: n.done, Lock: &n.lock})
	n.Steps = append(n.Steps, evidence.Snapshot{Node: n.Node, Subject: evidence.Subject{Pod: evidence.PodRef{UID: uid}, Image: "shop/web:1"}})
	return uid
}

func (n *node) look(t testing.TB, co *Collector) error {
	add, err := co.Gather(t.Context(), nil, n.Inspection)
	if add != nil {
		add(&n.Inspection)
	}
	return err
}

// await looks until a step's work is as wanted, and has been since an earlier look.
func (n *node) await(t testing.TB, co *Collector, step int, want string) []evidence.Goroutine {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		err := n.look(t, co)
		var got []string
		for _, g := range n.Steps[step].Work {
			got = append(got, fmt.Sprintf("%d %s [%s]", g.Depth, g.Frames[g.Innermost()].Short(), g.Wait))
			if g.Still == 0 {
				err = errors.New("it has moved")
			}
		}
		if err == nil && strings.Join(got, ", ") == want {
			return n.Steps[step].Work
		} else if time.Now().After(deadline) {
			t.Fatalf("got %q (%v), want %q", got, err, want)
		}
	}
}

func TestAPodsGoroutinesAreFollowed(t *testing.T) {
	n, co := newNode(t), New(true)
	holder := n.add(kubelet.Hold)
	n.await(t, co, 0, "0 kubelet.Hold [chan receive]")
	waiter := n.add(kubelet.Hold)
	n.add(kubelet.Hold)
	n.add(kubelet.Delegate)
	n.add(nil)
	work := n.await(t, co, 1, "0 kubelet.Hold [sync.Mutex.Lock], 1 kubelet.Hold [chan receive]")
	if work[0].Pod != waiter || work[1].Pod != holder || !work[1].Holds {
		t.Errorf("got %+v", work)
	}
	n.await(t, co, 3, "0 kubelet.Delegate [sync.WaitGroup.Wait], 1 kubelet.child [chan receive]")
	if work := n.await(t, co, 4, "0 kubelet.(*podWorkers).podWorkerLoop [chan receive]"); !work[0].Idle() {
		t.Error("the worker is not idle")
	}
}

func TestNamesAreReadOnlyInCallsToPlugins(t *testing.T) {
	n, co := newNode(t), New(true)
	n.add(devicemanager.Allocate)
	n.add(kubelet.Hold)
	if work := n.await(t, co, 0, "0 devicemanager.(*endpointImpl).allocate [chan receive]"); !work[0].Mentions("shop/web:1") {
		t.Errorf("the call does not mention its image: %+v", work)
	}
	if work := n.await(t, co, 1, "0 kubelet.Hold [chan receive]"); work[0].Mentions("shop/web:1") {
		t.Errorf("names were read for another goroutine: %+v", work)
	}
}

func TestNothingIsReadUnlessNeededAndAllowed(t *testing.T) {
	n := newNode(t)
	n.add(kubelet.Hold)
	n.Steps[0].SkipCostlyCollectors = true
	if err := n.look(t, New(true)); err != nil || n.Node.Stacks.Kubelet != nil {
		t.Errorf("with no step to explain: %v, %+v", err, n.Node.Stacks)
	}
	n.Steps[0].SkipCostlyCollectors = false
	err := n.look(t, New(false))
	if stacks := n.Node.Stacks; err != nil || stacks.Kubelet != nil || !slices.ContainsFunc(stacks.Blind, func(why string) bool { return strings.Contains(why, "probes.goroutines") }) {
		t.Errorf("when switched off: %v, %+v", err, stacks)
	}
}

// BenchmarkLook has all of 110 pods stuck.
func BenchmarkLook(b *testing.B) {
	n, co := newNode(b), New(true)
	for range 110 {
		n.add(kubelet.Delegate)
	}
	n.await(b, co, 109, "0 kubelet.Delegate [sync.WaitGroup.Wait], 1 kubelet.child [chan receive]")
	b.ReportAllocs()
	for b.Loop() {
		if err := n.look(b, co); err != nil {
			b.Fatal(err)
		}
	}
}

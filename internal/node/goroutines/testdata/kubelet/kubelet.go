// Package kubelet has goroutines in the shape of the kubelet's, with the names that the collector goes by.
package kubelet

import (
	"strings"
	"sync"
)

// Pod is what a worker is given to do.
type Pod struct {
	UID, Image string
	// Sync is called by the worker.
	Sync func(*Pod)
	// Done is closed when all are to go on.
	Done chan struct{}
	Lock *sync.Mutex
}

type podWorkers struct{ last string }

// Start gives a pod a worker, which stays idle if Sync is nil.
func Start(p Pod) {
	p.UID, p.Image = strings.Clone(p.UID), strings.Clone(p.Image)
	updates := make(chan *Pod, 1)
	if p.Sync != nil {
		updates <- &p
	}
	go func() { <-p.Done; close(updates) }()
	go new(podWorkers).podWorkerLoop(p.UID, updates)
}

//go:noinline
func (w *podWorkers) podWorkerLoop(uid string, updates chan *Pod) {
	for p := range updates {
		syncPod(p, 8)
	}
	w.last = uid
}

//go:noinline
func syncPod(p *Pod, depth int) {
	if depth == 0 {
		p.Sync(p)
	} else {
		syncPod(p, depth-1)
	}
	p.Sync = nil
}

// Hold waits with the lock held.
func Hold(p *Pod) {
	p.Lock.Lock()
	defer p.Lock.Unlock()
	<-p.Done
}

// Delegate starts a child that it does not wait for, and one that it does.
func Delegate(p *Pod) {
	startBystander(p.Done)
	var children sync.WaitGroup
	children.Add(1)
	go func() { defer children.Done(); child(p) }()
	children.Wait()
}

//go:noinline
func startBystander(done chan struct{}) { go func() { <-done }() }

//go:noinline
func child(p *Pod) { <-p.Done }

package kubelet

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
)

// Tracker keeps track of the kubelet's process, which comes and goes.
type Tracker struct {
	mu      sync.Mutex
	process Process // the last one that was found, with no PID once it has exited
	peers   []int
	// dialled is the PID of the last kubelet that was seen to have a connection to the runtime or to a relay.
	dialled int
}

// Follow searches again whenever the kubelet has gone, until ctx ends.
func (k *Tracker) Follow(ctx context.Context, runtimeSocket string) {
	for misses := 0; ctx.Err() == nil; {
		// A kubelet that runs in a container is never found.
		period := time.Second
		if misses > 0 {
			period = time.Duration(1+min(misses/60, 9)) * time.Second / 2
		}
		try.Pause(ctx, period)
		if misses++; k.Find() {
			misses = 0
			k.noteDialled(runtimeSocket)
		}
	}
}

// Find reports whether a kubelet runs.
func (k *Tracker) Find() bool {
	k.mu.Lock()
	process, peers := k.process, k.peers
	k.mu.Unlock()
	if process.PID != 0 && (slices.Contains(peers, process.PID) || process.Alive()) { // a connection ends with its process
		return true
	}
	found, err := Find(peers...)
	k.mu.Lock()
	defer k.mu.Unlock()
	if err != nil {
		k.process.PID = 0
		return false
	}
	k.process = found
	return true
}

func (k *Tracker) noteDialled(runtimeSocket string) {
	k.mu.Lock()
	pid, program, known := k.process.PID, k.process.Program, k.dialled == k.process.PID || slices.Contains(k.peers, k.process.PID)
	k.mu.Unlock()
	if known || hasDialled(pid, program, runtimeSocket) {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.dialled = pid
	}
}

// hasDialled reports whether the process is connected to that socket, or so old that it must have tried.
func hasDialled(pid int, program Program, endpoint string) bool {
	const slowestStart, maxDescriptors = 5 * time.Minute, 1024
	view := proc.Node.View()
	if stat, _ := view.Stat(pid); time.Since(proc.BootTime().Add(stat.Start)) > slowestStart {
		return true
	}
	if program == K3s {
		return false // it talks to its containerd long before it starts the kubelet
	}
	peers := view.Peers()
	for _, target := range view.Descriptors(pid, maxDescriptors) {
		if peer, ok := peers[target]; ok && socket.Canonical(peer.Address) == socket.Canonical(endpoint) {
			return true
		}
	}
	return false
}

// Dialled reports whether the kubelet has got as far as connecting, which on a slow machine takes minutes.
func (k *Tracker) Dialled() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.dialled == k.process.PID
}

// Latest returns the last kubelet that was found, with no PID if that has exited.
func (k *Tracker) Latest() Process {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.process
}

// Prefer names the processes that are connected to a relay.
func (k *Tracker) Prefer(peers []int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.peers = peers
}

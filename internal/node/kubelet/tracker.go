package kubelet

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
)

// Tracker keeps track of the kubelet's process, which comes and goes.
type Tracker struct {
	process atomic.Pointer[Process] // the last one that was found, with no PID once it has exited
	peers   atomic.Pointer[[]int]
	// dialled is the PID of the last kubelet that was seen to have a connection to the runtime or to a relay.
	dialled atomic.Int64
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
			if p := k.Latest(); k.Dialled() || slices.Contains(k.connected(), p.PID) || hasDialled(p.PID, p.Program, runtimeSocket) {
				k.dialled.Store(int64(p.PID))
			}
		}
	}
}

// Find reports whether a kubelet runs.
func (k *Tracker) Find() bool {
	last, peers := k.Latest(), k.connected()
	if last.PID != 0 && (slices.Contains(peers, last.PID) || last.Alive()) { // a connection ends with its process
		return true
	}
	found, err := Find(peers...)
	if err != nil {
		found, found.PID = last, 0
	}
	k.process.Store(&found)
	return err == nil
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
func (k *Tracker) Dialled() bool { return k.dialled.Load() == int64(k.Latest().PID) }

// Latest returns the last kubelet that was found, with no PID if that has exited.
func (k *Tracker) Latest() Process { return *cmp.Or(k.process.Load(), &Process{}) }

// Prefer names the processes that are connected to a relay.
func (k *Tracker) Prefer(peers []int) { k.peers.Store(&peers) }

func (k *Tracker) connected() []int { return *cmp.Or(k.peers.Load(), new([]int)) }

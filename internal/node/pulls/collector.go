// Package pulls finds out how far image pulls have come, and which pods wait behind them.
//
// containerd has no API for a pull's progress, but it holds all that one pull has fetched or is fetching under a lease
// of its own. The package reads those leases, matches them to the pods that wait for an image, and changes nothing.
package pulls

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
)

const (
	// maxReply is the most that the kubelet accepts.
	maxReply = 16 << 20
	// staleAfter is how long the last good reading is used after a read fails, so that a cause does not flicker.
	staleAfter = 15 * time.Second
)

// Collector inspects pulls. Its methods must not be called at the same time.
type Collector struct {
	// A separate image service, such as a lazy snapshotter's, hands each pull on to the runtime.
	runtime, imageService *grpc.ClientConn
	runtimeSocket         string

	store  store
	images images
	queue  queue
	slots  slots
}

// New returns a Collector for the runtime and the image service, which may be one. It connects when it first has a question.
func New(runtime, imageService string) *Collector {
	const connectLimit = 5 * time.Second
	p := &Collector{runtime: socket.GRPC(runtime, connectLimit, maxReply), runtimeSocket: socket.Path(runtime), images: images{}}
	if p.imageService = p.runtime; socket.Path(imageService) != p.runtimeSocket {
		p.imageService = socket.GRPC(imageService, connectLimit, maxReply)
	}
	return p
}

// Close ends the Collector's connections. That fails only if they are closed already.
func (p *Collector) Close() {
	_ = p.runtime.Close()
	_ = p.imageService.Close()
}

// Gather finds the Pull that each step waits for. It returns what it has when ctx ends.
func (p *Collector) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	node := in.Node
	p.queue.note(node)
	waiters := findWaiters(node, in.Steps)
	if len(waiters) == 0 {
		return func(*evidence.Inspection) {}, nil
	}
	if node.Runtime.Down != "" {
		return nil, errors.New(node.Runtime.Down)
	}
	p.store.failure, p.store.downloads = nil, node.Downloads
	transfers, unseen := p.transfers(ctx, node)
	waiters = p.images.unmet(ctx, p.imageService, node.Now, waiters, transfers)
	match(waiters, transfers, node.Stacks.Pulling)

	for _, w := range waiters {
		if w.retry {
			w.found.Image = w.certainImage()
		}
		switch {
		case w.transfer != nil, w.contested != nil:
			w.found = w.pull()
		case w.mayBackOff:
		case w.shared:
			w.found = sharedPause(w, transfers)
		case w.kind == inCall && unseen == nil:
			w.found = w.unseenPull("containerd has not begun the pull, or has just finished it")
		case w.kind == inCall, w.kind == maybeInCall && w.lacking && unseen != nil:
			w.found = w.unseenPull(unseen.Error())
		}
	}
	p.slots.place(node, waiters, transfers)
	p.queue.place(waiters, transfers, unseen == nil)
	downloads := p.store.downloads
	return func(to *evidence.Inspection) {
		to.Node.Downloads = downloads
		for _, w := range waiters {
			for _, i := range w.subjects {
				to.Steps[i].Pull = w.found
			}
		}
	}, p.store.failure
}

// transfers returns containerd's pulls, or why they cannot be seen.
func (p *Collector) transfers(ctx context.Context, node *evidence.Node) ([]*transfer, error) {
	if name := node.Runtime.Name; name != "" && name != "containerd" {
		return nil, errors.New(name + " does not show the progress of a pull")
	}
	return p.store.transfers(ctx, p.runtime, p.runtimeSocket, node.Now)
}

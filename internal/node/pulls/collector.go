// Package pulls finds out how far image pulls have come, and which pods wait behind them.
//
// containerd has no API for a pull's progress, but it holds all that one pull has fetched or is fetching under a lease
// of its own. The package reads those leases, matches them to the pods that wait for an image, and changes nothing.
// CRI-O has a directory for each pull, its spool, which shows the bytes so far and not how many are to come.
package pulls

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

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

const noDownload = "the runtime has no download open for it, as at the start or the end of a pull"

// Collector inspects pulls. Its methods must not be called at the same time.
type Collector struct {
	// A separate image service, such as a lazy snapshotter's, hands each pull on to the runtime.
	runtime, imageService *grpc.ClientConn
	runtimeSocket         string

	store  store
	spools map[string]*spool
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
	match(waiters, transfers, node.Stacks.Runtime)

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
			w.found = w.unseenPull(noDownload)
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

// transfers returns the runtime's pulls, or why they cannot be seen.
func (p *Collector) transfers(ctx context.Context, node *evidence.Node) ([]*transfer, error) {
	if node.Runtime.Profile().Spools != "" {
		return p.spooled(node), nil
	}
	return p.store.transfers(ctx, p.runtime, p.runtimeSocket, node.Now)
}

// askAgainAfter spaces the questions about one image, so that on a node with very many each gets its turn.
const askAgainAfter = 1500 * time.Millisecond

// images remembers which images the node lacks.
type images map[string]answer

type answer struct {
	lacking bool
	at      time.Time
}

// unmet drops the waiters that need no pull, and those of which that is not known.
func (im images) unmet(ctx context.Context, conn grpc.ClientConnInterface, now time.Time, waiters []*waiter, transfers []*transfer) []*waiter {
	client := cri.NewImageServiceClient(conn)
	maps.DeleteFunc(im, func(_ string, a answer) bool { return now.Sub(a.at).Abs() > staleAfter })

	var names []string
	count := map[waiterKind]int{}
	for _, w := range waiters {
		count[w.kind]++
		for _, n := range w.needs {
			names = append(names, n.image)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	slices.SortStableFunc(names, func(a, b string) int { return im[a].at.Compare(im[b].at) })
	for _, name := range names {
		if ctx.Err() != nil || now.Sub(im[name].at) < askAgainAfter {
			break
		}
		if reply, err := client.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}}); err == nil {
			im[name] = answer{lacking: reply.GetImage() == nil, at: now}
		}
	}
	noPause := count[inSandbox] > 0 && len(transfers) > count[inCall] && lacksPause(ctx, client)

	return slices.DeleteFunc(waiters, func(w *waiter) bool {
		if w.lacking = w.kind == inSandbox && noPause; len(w.needs) == 0 {
			return false
		}
		for i, n := range w.needs {
			answer, known := im[n.image]
			if !known && !n.always {
				w.needs = w.needs[:i] // the kubelet may not have got past this one
				break
			}
			w.needs[i].lacking = answer.lacking
		}
		return !w.pickImage(transfers)
	})
}

// lacksPause reports whether the node has nothing that could be its sandbox image. containerd 2 does not say which
// image that is, but it pins it.
func lacksPause(ctx context.Context, client cri.ImageServiceClient) bool {
	reply, err := client.ListImages(ctx, &cri.ListImagesRequest{})
	return err == nil && !slices.ContainsFunc(reply.GetImages(), func(image *cri.Image) bool {
		return image.GetPinned() || slices.ContainsFunc(image.GetRepoTags(), namedPause)
	})
}

func namedPause(image string) bool { return strings.HasPrefix(path.Base(image), "pause") }

// overlapAfter is how long calls must have been in flight together to count as parallel. The end of one call may be
// read later than the start of the next, if they went through different relays.
const overlapAfter = 2 * time.Second

// queue infers the kubelet's queue of pulls, which no API exposes.
type queue struct {
	kubelet int
	// limit is how many pulls this kubelet runs at once. With fewer in flight, none is queued.
	limit evidence.PullLimit
	// peak is the most that it was seen to run at once.
	peak evidence.PullLimit
}

func (q *queue) note(node *evidence.Node) {
	if q.kubelet != node.Kubelet.PID {
		*q = queue{kubelet: node.Kubelet.PID}
	}
	var running evidence.PullLimit
	for _, call := range node.Pulls {
		if call.Pod.UID != "" && node.Now.Sub(call.Since) >= overlapAfter {
			running++
		}
	}
	q.limit, q.peak = node.Kubelet.PullLimit, max(q.peak, running)
	if q.peak > q.limit {
		q.limit = evidence.UnknownPullLimit // its files have changed since it started
	}
}

// place marks the waiters that have no pull of their own as queued behind those that have.
func (q *queue) place(waiters []*waiter, transfers []*transfer, storeRead bool) {
	inferred := slices.ContainsFunc(waiters, func(w *waiter) bool { return w.kind == maybeInCall })
	if q.limit == evidence.UnknownPullLimit || inferred && !storeRead {
		return
	}
	var ahead []evidence.Pull
	for _, w := range waiters {
		if w.kind == inCall && w.pod.UID != "" || w.kind == maybeInCall && w.transfer != nil {
			ahead = append(ahead, w.found)
		}
	}
	if inferred {
		// The pull in the way may be that of a pod which was not asked about, or was deleted by force.
		for _, t := range transfers {
			if t.owner == nil && len(t.repositories) > 0 {
				ahead = append(ahead, t.Pull)
			}
		}
	}
	if len(ahead) < int(q.limit) {
		return
	}
	slices.SortStableFunc(ahead, func(a, b evidence.Pull) int { return a.Since.Compare(b.Since) })
	for _, w := range waiters {
		if (w.kind == beforeCall || w.kind == maybeInCall) && w.transfer == nil && w.contested == nil && !w.mayBackOff {
			w.found = evidence.Pull{Pod: w.pod, Image: w.certainImage(), Phase: evidence.PullInQueue, Ahead: ahead, NotBefore: w.since, Retry: w.retry}
		}
	}
}

// defaultSlots is containerd's default max_concurrent_downloads. It does not say what is in force.
const defaultSlots = 3

// firstByteWithin is longer than a download that has a slot takes to begin.
const firstByteWithin = 2 * time.Second

// slots infers containerd's limit on the node's downloads.
type slots struct {
	// peak is the most layers that were seen to be received at once. With fewer, a slot is free.
	peak int
}

// place marks the pulls that have asked for something and received nothing, while others fill every slot. Without
// this they would look stalled.
func (s *slots) place(node *evidence.Node, waiters []*waiter, transfers []*transfer) {
	// Before 2.1 each pull has slots of its own.
	if version := strings.TrimPrefix(node.Runtime.Version, "v"); strings.HasPrefix(version, "1.") || strings.HasPrefix(version, "2.0.") {
		return
	}
	var holders []evidence.Pull
	taken := 0
	for _, t := range transfers {
		if taken += t.receiving; t.receiving > 0 && t.owner != nil {
			holders = append(holders, t.owner.pull())
		} else if t.receiving > 0 {
			holders = append(holders, t.Pull)
		}
	}
	if s.peak = max(s.peak, taken, defaultSlots); taken < s.peak {
		return
	}
	inAnotherPull := func(l evidence.Layer) bool { return l.Partial() && !l.Held }
	for _, w := range waiters {
		t := w.transfer
		if t != nil && t.asking > 0 && t.receiving == 0 && node.Now.Sub(t.moved) >= firstByteWithin && !slices.ContainsFunc(t.Layers, inAnotherPull) {
			w.found.Phase, w.found.Ahead = evidence.PullAwaitingSlot, holders
			t.history.awaitedSlot = node.Now
		}
	}
}

package pulls

import (
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
)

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

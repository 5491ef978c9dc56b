package pulls

import (
	"slices"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
)

const (
	// queuedAfter is longer than a kubelet that is free to pull takes to ask for the image.
	queuedAfter = 2 * time.Second
	// downloadSlots is containerd's default max_concurrent_downloads. It does not say what is in force.
	downloadSlots = 3
)

// queue infers the kubelet's queue of pulls, which it shows to nobody.
type queue struct {
	kubelet int
	// widest is the most pulls that this kubelet was seen to run at once. With fewer in flight, none is queued.
	widest int
}

func (q *queue) note(node *diagnose.Node) {
	if q.kubelet != node.Kubelet.PID {
		*q = queue{kubelet: node.Kubelet.PID}
	}
	running := 0
	for _, call := range node.Pulls {
		if call.Pod.UID != "" {
			running++
		}
	}
	q.widest = max(q.widest, running)
}

// place marks the wants that have no pull of their own as queued behind those that have.
func (q *queue) place(node *diagnose.Node, wants []*want, transfers []*transfer) {
	var ahead []diagnose.Pull
	for _, w := range wants {
		if w.kind == inCall && w.pod.UID != "" || w.kind == maybeInCall && w.transfer != nil {
			ahead = append(ahead, w.found)
		}
	}
	if !node.Proxied {
		// The pull in the way may be that of a pod which was not asked about, or was deleted by force.
		for _, t := range transfers {
			if t.owner == nil && len(t.repositories) > 0 {
				ahead = append(ahead, t.Pull)
			}
		}
	}
	if len(ahead) == 0 || len(ahead) < q.widest {
		return
	}
	slices.SortStableFunc(ahead, func(a, b diagnose.Pull) int { return a.Since.Compare(b.Since) })
	for _, w := range wants {
		if (w.kind == beforeCall || w.kind == maybeInCall) && w.transfer == nil && node.Now.Sub(w.since) >= queuedAfter {
			w.found = diagnose.Pull{Pod: w.pod, Image: w.image, Phase: diagnose.PullInQueue, Ahead: ahead}
		}
	}
}

// findSlotWaits marks the pulls that have asked for something and received nothing, while others fill every slot.
// Without this they would look stalled.
func findSlotWaits(wants []*want, transfers []*transfer, now time.Time) {
	var holders []diagnose.Pull
	slots := 0
	for _, t := range transfers {
		if t.receiving == 0 {
			continue
		}
		slots += t.receiving
		if t.owner != nil {
			holders = append(holders, t.owner.pull())
		} else {
			holders = append(holders, t.Pull)
		}
	}
	if slots < downloadSlots {
		return
	}
	for _, w := range wants {
		t := w.transfer
		if t != nil && t.asking > 0 && t.receiving == 0 && !slices.ContainsFunc(t.Layers, diagnose.Layer.Partial) {
			w.found.Phase, w.found.Ahead = diagnose.PullAwaitingSlot, holders
			t.history.awaitedSlot = now
		}
	}
}

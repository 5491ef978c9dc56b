package pulls

import (
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
)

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

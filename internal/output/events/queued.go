package events

import (
	"cmp"
	"time"
)

// Queued lists the events that are yet to be written.
func (r *Recorder) Queued() (all []Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.pending {
		all = append(all, *d)
	}
	return all
}

// Adopt queues the events of another observer, which has logged them. This one's own version of an event is newer.
func (r *Recorder) Adopt(all []Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range all {
		switch id := q.id(); {
		case r.pending[id] != nil:
			d := new(*r.pending[id]) // a writer may be reading it
			d.First, r.pending[id] = cmp.Or(q.First, q.At), d
			r.queue.Add(id)
		case len(r.pending) >= maxPending || time.Since(q.At) > maxDelay:
			r.Dropped()
		default:
			r.pending[id] = &q
			r.queue.Add(id)
		}
	}
}

package host

import (
	"context"
	"time"
)

const (
	// patience is how long a look waits for one read before it goes on without it.
	patience = 100 * time.Millisecond
	// fresh is for how long a result that came too late for its look is of use to the next.
	fresh = 3 * time.Second
)

// tries runs reads that may block in the kernel for ever. Each that does pins a thread, and nothing can free it, so
// there is at most one per key, and at most limit in all.
type tries[K comparable, V any] struct {
	limit int
	late  map[K]*try[V]
}

type try[V any] struct {
	done  chan struct{} // closed once the other fields are set
	value V
	ended time.Time
}

func newTries[K comparable, V any](limit int) *tries[K, V] {
	return &tries[K, V]{limit: limit, late: map[K]*try[V]{}}
}

// do returns the result of read, or of an earlier read for the key that has ended since. It reports false if there is
// none yet. As read may outlive the look, it must touch nothing that changes.
func (ts *tries[K, V]) do(ctx context.Context, key K, read func() V) (V, bool) {
	var none V
	if t, ok := ts.late[key]; ok {
		if !t.finished() {
			return none, false
		}
		delete(ts.late, key)
		if time.Since(t.ended) < fresh {
			return t.value, true
		}
	}
	if ctx.Err() != nil || ts.exhausted() {
		return none, false
	}
	t := &try[V]{done: make(chan struct{})}
	go func() {
		t.value, t.ended = read(), time.Now()
		close(t.done)
	}()
	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-t.done:
	case <-timer.C:
	case <-ctx.Done():
	}
	if t.finished() {
		return t.value, true
	}
	ts.late[key] = t
	return none, false
}

// exhausted reports whether the limit is taken up by reads that still block.
func (ts *tries[K, V]) exhausted() bool {
	if len(ts.late) < ts.limit {
		return false
	}
	for key, t := range ts.late {
		if t.finished() {
			delete(ts.late, key)
		}
	}
	return len(ts.late) >= ts.limit
}

func (t *try[V]) finished() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

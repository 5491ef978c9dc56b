package try

import (
	"context"
	"maps"
	"time"
)

const (
	// Patience is how long Keyed.Do waits for one read before it goes on without it.
	Patience = 100 * time.Millisecond
	// fresh is how long a result that came too late for its caller is kept for the next.
	fresh = 3 * time.Second
)

// Keyed runs at most one read for each key, in a pool of its own. Only the methods of that pool may be called
// concurrently.
type Keyed[K comparable, V any] struct {
	*Pool
	late map[K]*One[V]
}

// NewKeyed returns a Keyed with room for limit outstanding reads.
func NewKeyed[K comparable, V any](limit int) *Keyed[K, V] {
	return &Keyed[K, V]{Pool: NewPool(limit), late: map[K]*One[V]{}}
}

// Do returns the result of f, or of an earlier read for the key that has ended since. It reports false if there is
// none yet. As f may outlive the call, it must touch nothing that the caller changes.
func (k *Keyed[K, V]) Do(ctx context.Context, key K, f func() V) (none V, ok bool) {
	if o := k.late[key]; o != nil {
		if o.Outstanding() {
			return none, false
		}
		delete(k.late, key)
		if value, ended := o.Latest(); time.Since(ended) < fresh {
			return value, true
		}
	}
	o := &One[V]{}
	if ctx.Err() != nil || !o.Start(k.Pool, f) {
		return none, false
	}
	if WaitAll(ctx, Patience, o); !o.Outstanding() {
		value, _ := o.Latest()
		return value, true
	}
	if len(k.late) >= k.limit {
		maps.DeleteFunc(k.late, func(_ K, o *One[V]) bool { return !o.Outstanding() })
	}
	k.late[key] = o
	return none, false
}

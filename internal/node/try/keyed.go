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

// Keyed runs at most one read for each key. The zero value is ready for use, and it is not safe for concurrent use.
type Keyed[K comparable, V any] struct{ late map[K]*One[V] }

// Do returns the result of f, or of an earlier read for the key that has ended since. It reports false if there is
// none yet. As f may outlive the call, it must touch nothing that the caller changes.
func (k *Keyed[K, V]) Do(ctx context.Context, pool *Pool, key K, f func() V) (none V, ok bool) {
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
	if ctx.Err() != nil || !o.Start(pool, f) {
		return none, false
	}
	if WaitAll(ctx, Patience, o); !o.Outstanding() {
		value, _ := o.Latest()
		return value, true
	}
	if k.late == nil {
		k.late = map[K]*One[V]{}
	} else if len(k.late) >= pool.limit {
		maps.DeleteFunc(k.late, func(_ K, o *One[V]) bool { return !o.Outstanding() })
	}
	k.late[key] = o
	return none, false
}

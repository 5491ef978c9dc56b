// Package try runs reads that may never return, such as a system call on a dead mount or a call to a stopped daemon.
//
// The caller waits only for as long as it can afford. The read goes on without it, and is not repeated until it has
// ended: one that blocks in the kernel pins a thread, and nothing can free it.
package try

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// One runs one read at a time, and keeps the result of the last that ended. The zero value is ready for use. Only
// BlockedSince may be called concurrently with its other methods.
type One[T any] struct {
	// running is nil while no read is outstanding.
	running *read[T]
	last    read[T]
	began   time.Time
	// blocked is began, for as long as that read is outstanding.
	blocked atomic.Pointer[time.Time]
}

type read[T any] struct {
	done  chan struct{} // closed once the other fields are set
	value T
	ended time.Time
}

// Start begins a read and reports true, unless an earlier one is outstanding or the pool is full. pool may be nil.
// As f may outlive its caller's interest, it must touch nothing that the caller changes.
func (o *One[T]) Start(pool *Pool, f func() T) bool {
	if o.Outstanding() {
		return false
	}
	release, ok := pool.acquire()
	if !ok {
		return false
	}
	r := &read[T]{done: make(chan struct{})}
	o.running, o.began = r, time.Now()
	o.blocked.Store(new(o.began))
	go func() {
		defer close(r.done)
		defer o.blocked.Store(nil)
		defer release()
		r.value, r.ended = f(), time.Now()
	}()
	return true
}

// Wait reports whether the outstanding read, if there is one, ended before ctx did.
func (o *One[T]) Wait(ctx context.Context) bool {
	if o.running != nil {
		select {
		case <-o.running.done:
		case <-ctx.Done():
		}
	}
	return !o.Outstanding()
}

// Within returns the result of read, unless ctx ends first. read may then outlive the call.
func Within[T any](ctx context.Context, read func() (T, error)) (value T, ended bool, err error) {
	var one One[error]
	result := new(T)
	one.Start(nil, func() (err error) {
		*result, err = read()
		return err
	})
	if !one.Wait(ctx) {
		return value, false, nil
	}
	return *result, true, one.last.value
}

// A Waiter is a One of any type.
type Waiter interface{ Wait(context.Context) bool }

// WaitAll waits for the reads to end, but no longer than limit and ctx allow.
func WaitAll(ctx context.Context, limit time.Duration, reads ...Waiter) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for _, r := range reads {
		r.Wait(ctx)
	}
}

// Outstanding reports whether a read has begun and not ended.
func (o *One[T]) Outstanding() bool {
	if o.running != nil {
		select {
		case <-o.running.done:
			o.last, o.running = *o.running, nil
		default:
		}
	}
	return o.running != nil
}

// Latest returns the result of the last read that ended, and when it did. Both are zero if none has.
func (o *One[T]) Latest() (T, time.Time) {
	o.Outstanding()
	return o.last.value, o.last.ended
}

// Began is when the last read began; zero if none has.
func (o *One[T]) Began() time.Time { return o.began }

// BlockedSince returns when the outstanding read began; zero if there is none.
func (o *One[T]) BlockedSince() time.Time { return *cmp.Or(o.blocked.Load(), &time.Time{}) }

// A Pool bounds the reads that are outstanding, and with them the threads that a dead filesystem can hold.
type Pool struct {
	limit int

	mu    sync.Mutex
	began []time.Time // of each outstanding read, oldest first
}

// NewPool returns a pool with room for limit reads.
func NewPool(limit int) *Pool { return &Pool{limit: limit} }

func (p *Pool) acquire() (release func(), ok bool) {
	if p == nil {
		return func() {}, true
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.began) >= p.limit {
		return nil, false
	}
	now := time.Now()
	p.began = append(p.began, now)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		i := slices.Index(p.began, now)
		p.began = slices.Delete(p.began, i, i+1)
	}, true
}

// Full reports whether no further read can begin.
func (p *Pool) Full() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.began) >= p.limit
}

// BlockedSince returns when the oldest outstanding read began; zero if there is none.
func (p *Pool) BlockedSince() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return cmp.Or(p.began...)
}

// A Blocker can leave reads behind in the kernel. BlockedSince is when the oldest began, or zero.
type Blocker interface{ BlockedSince() time.Time }

// Oldest returns when the oldest outstanding read of any of them began; zero if there is none.
func Oldest(blockers ...Blocker) (oldest time.Time) {
	for _, b := range blockers {
		if began := b.BlockedSince(); oldest.IsZero() || !began.IsZero() && began.Before(oldest) {
			oldest = began
		}
	}
	return oldest
}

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

// NextBeat fires at the next multiple of period, so that all who wait for one share a wake-up. Those are most of
// what an idle observer costs.
func NextBeat(period time.Duration) <-chan time.Time { return time.After(untilBeat(period)) }

func untilBeat(period time.Duration) time.Duration {
	return period - time.Duration(time.Now().UnixNano())%period
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Pause waits for the next beat, or until ctx ends.
func Pause(ctx context.Context, period time.Duration) { Sleep(ctx, untilBeat(period)) }

package volumes

import (
	"context"
	"time"
)

// attempt runs one read at a time, which may never return, and keeps the result of the last that did.
type attempt[T any] struct {
	// done is closed once pending is set. It is nil while no read is outstanding.
	done    chan struct{}
	pending T
	result  T
	// began is when the last read began, and asked when one was last wanted.
	began, asked time.Time
}

// start runs read, unless an earlier one is outstanding or all slots are taken. It returns a channel that closes when
// the read ends, or nil if it began none. With nil slots there is no limit.
func (a *attempt[T]) start(slots chan struct{}, now time.Time, read func() T) <-chan struct{} {
	a.asked = now
	if _, outstanding := a.latest(); outstanding {
		return nil
	}
	if slots != nil {
		select {
		case slots <- struct{}{}:
		default:
			return nil
		}
	}
	done := make(chan struct{})
	a.done, a.began = done, now
	go func() {
		defer close(done)
		a.pending = read()
		if slots != nil {
			<-slots
		}
	}()
	return done
}

// latest returns the last result, and whether a read is outstanding.
func (a *attempt[T]) latest() (T, bool) {
	select {
	case <-a.done:
		a.result, a.done = a.pending, nil
	default:
	}
	return a.result, a.done != nil
}

// forgotten reports whether the attempt can be dropped. An outstanding one stays, or it would be repeated.
func (a *attempt[T]) forgotten(now time.Time) bool {
	_, outstanding := a.latest()
	return !outstanding && now.Sub(a.asked) > forgetAfter
}

// await waits for reads that have just begun, as far as ctx and patience allow.
func await(ctx context.Context, reads ...<-chan struct{}) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, done := range reads {
		if done == nil {
			continue
		}
		select {
		case <-done:
		case <-ctx.Done():
			return
		}
	}
}

package observer

import (
	"context"
	"runtime"
	"runtime/debug"
	"time"
)

const (
	// restPace takes the place of pace while the node is calm, when waking up is most of what the observer costs. A
	// call that begins meanwhile is read late, but with its true start.
	restPace = time.Second
	// settleAfter of calm, the process goes down to one running thread, so that a wake-up rouses no second. If more
	// than burstTurns were busy, it also gives back what they made the heap grow to, which Go would keep for minutes.
	settleAfter, burstTurns = 10 * time.Second, 25
)

// rest is how calm the node has been, as the loop sees it.
type rest struct {
	lastBusy time.Time
	// busyTurns counts since memory was last given back.
	busyTurns int
	// threads is the GOMAXPROCS to go back to; zero unless the process has settled.
	threads int
}

// relax sets the pace for what is going on.
func (o *observer) relax(now time.Time) {
	calm := o.calm(now) && len(o.looks.waiting) == 0 && !o.looks.soon
	if wasCalm := o.relays.resting.Swap(calm); wasCalm && !calm {
		o.relays.wake()
	}
	switch r := &o.rest; {
	case !calm || r.lastBusy.IsZero():
		if r.threads != 0 {
			runtime.GOMAXPROCS(r.threads)
		}
		*r = rest{lastBusy: now, busyTurns: r.busyTurns + 1}
	case r.threads == 0 && now.Sub(r.lastBusy) > settleAfter:
		r.threads = runtime.GOMAXPROCS(1)
		if r.busyTurns > burstTurns {
			r.busyTurns = 0
			debug.FreeOSMemory()
		}
	}
}

// nextBeat fires at the next multiple of period, so that all who wait for one share a wake-up.
func nextBeat(period time.Duration) <-chan time.Time {
	return time.After(period - time.Duration(time.Now().UnixNano())%period)
}

func sleepToBeat(ctx context.Context, period time.Duration) {
	select {
	case <-ctx.Done():
	case <-nextBeat(period):
	}
}

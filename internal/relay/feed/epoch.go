package feed

import (
	"time"

	"golang.org/x/sys/unix"
)

// maxLead is the most by which a call can seem older than it is, if its relay does not send state.Monotonic.
const maxLead = 250 * time.Millisecond

// epoch places a relay's start on the observer's clock.
//
// It errs on the early side. A call that seemed to begin even a millisecond late would be younger than what the runtime
// made for it, such as a pull's lease, and so would not be matched with that.
type epoch struct {
	time.Time
	// The relay began between these.
	earliest, latest time.Time
}

// narrow takes in a state that the relay made between from and to, when it had run for uptime.
func (e *epoch) narrow(from, to time.Time, uptime time.Duration) {
	first := e.IsZero()
	if earliest := from.Add(-uptime); first || earliest.After(e.earliest) {
		e.earliest = earliest
	}
	if latest := to.Add(-uptime); first || latest.Before(e.latest) {
		e.latest = latest
	}
	// Counting back from the present keeps the wall time right after that clock has stepped.
	e.Time = to.Add(max(e.earliest.Sub(to), e.latest.Sub(to)-maxLead))
}

// monotonic reads CLOCK_MONOTONIC, which processes share, unlike the monotonic reading in a time.Time. It is zero if
// the clock cannot be read.
func monotonic() time.Duration {
	var now unix.Timespec
	if unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) != nil {
		return 0
	}
	return time.Duration(now.Nano())
}

// Package feed is the protocol between a relay and its observers.
//
// The feed is state, not a queue of events. The relay keeps a Table of the calls in flight, and beside it a numbered,
// bounded ring of finished calls. An observer asks what changed since its last read, one line of JSON each way. If it
// is new, or the ring has moved past it, it gets the whole table, so it can always tell which calls are in flight.
//
// A relay outlives an upgrade while it finishes its calls, so fields are only ever added. Version changes when that
// is not enough.
package feed

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/pod/step"
)

// Version is the version of the protocol.
const Version = 1

// Limits on one line. A state with ten thousand calls takes a few megabytes.
const (
	maxRequest = 4 << 20
	maxState   = 256 << 20
)

// Cut asks the relay to end a call with DeadlineExceeded. It does nothing to a finished call.
type Cut struct {
	ID      uint64 `json:"id"`
	Message string `json:"message"`
}

// cursor is how far an observer has read.
type cursor struct {
	Begun    uint64 `json:"begun"`    // the ID of the latest call
	Finished uint64 `json:"finished"` // the number of calls that have entered the ring
}

type request struct {
	Version int `json:"version"`
	// From is nil on the first read.
	From *cursor `json:"from,omitempty"`
	Cuts []Cut   `json:"cuts,omitempty"`
}

type state struct {
	Version int           `json:"version"`
	Uptime  time.Duration `json:"uptime"`
	Cursor  cursor        `json:"cursor"`
	// Monotonic is CLOCK_MONOTONIC, read just before Uptime.
	Monotonic time.Duration `json:"monotonic,omitempty"`

	// Whole says that InFlight is the whole table, and not only the calls that began since the last read.
	Whole    bool        `json:"whole,omitempty"`
	InFlight []step.Call `json:"inFlight,omitempty"`
	Finished []step.Call `json:"finished,omitempty"`
	// Replayed says how many of Finished, from the first, an earlier observer has dealt with.
	Replayed int `json:"replayed,omitempty"`
	// Missed counts the calls that left the ring before any observer had read them.
	Missed uint64 `json:"missed,omitempty"`

	// Tallies are emptied by each read.
	Tallies []step.Tally `json:"tallies,omitempty"`
	// Peers are the processes that are connected to the relay.
	Peers []int `json:"peers,omitempty"`
	// Relist is when the sandboxes were last listed; zero if never.
	Relist time.Duration `json:"relist,omitempty"`
}

// monotonic reads CLOCK_MONOTONIC, which processes share, unlike the monotonic reading in a time.Time.
func monotonic() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // every Linux has this clock
	return time.Duration(now.Nano())
}

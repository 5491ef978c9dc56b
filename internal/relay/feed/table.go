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
	"bufio"
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"net"
	"slices"
	"sort"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/socket"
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

const (
	ringSize = 4096
	// A poll that ends as expected within this time, unseen by any observer, is only counted. A probe has its timeout on top.
	quickPoll = 100 * time.Millisecond
)

// Table is a relay's record of its calls. No method waits for an observer: the lock is held only to copy.
type Table struct {
	epoch    time.Time
	capacity int // of the ring

	mu       sync.Mutex
	flights  []*Flight   // in order of ID
	ring     []step.Call // finished call number n, from 0, is at n % capacity
	cursor   cursor
	shown    uint64 // calls up to this ID may have been seen in flight
	handled  uint64 // finished calls that an observer has confirmed, by asking for later ones
	tallies  map[tallyKey]*step.Tally
	peers    map[int]int // connections by PID
	relist   time.Duration
	lastRead map[int]time.Time // by PID, for as long as it is connected
}

type tallyKey struct {
	method  step.Name
	outcome step.Outcome
}

// Flight is a call's place in the table.
type Flight struct {
	call step.Call
	cut  func(message string)
}

// NewTable returns an empty table.
func NewTable() *Table {
	return &Table{
		epoch: time.Now(), capacity: ringSize,
		tallies: map[tallyKey]*step.Tally{}, peers: map[int]int{}, lastRead: map[int]time.Time{},
	}
}

// Begin enters a call, setting its ID and start. The call and its target must not change afterwards. cut is nil for a
// call that cannot be cut; it must not block, and may be called late or more than once.
func (t *Table) Begin(c step.Call, cut func(message string)) *Flight {
	f := &Flight{call: c, cut: cut}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cursor.Begun++
	f.call.ID, f.call.Start = t.cursor.Begun, time.Since(t.epoch)
	t.flights = append(t.flights, f)
	if c.Method.Relists() {
		t.relist = f.call.Start
	}
	return f
}

// Finish takes a call out of flight, setting the time of its end. It is called once for each Begin.
func (t *Table) Finish(f *Flight, end step.End) {
	t.mu.Lock()
	defer t.mu.Unlock()
	i, _ := t.find(f.call.ID)
	t.flights = slices.Delete(t.flights, i, i+1)
	end.At = time.Since(t.epoch)

	if took := end.At - f.call.Start; f.call.ID > t.shown && took < f.call.Granted()+quickPoll && f.call.Poll() && end.Expected() {
		key := tallyKey{f.call.Method, end.Outcome}
		if t.tallies[key] == nil {
			t.tallies[key] = &step.Tally{Method: key.method, Outcome: key.outcome}
		}
		t.tallies[key].Add(took)
		return
	}
	finished := f.call
	finished.End = new(end)
	if len(t.ring) < t.capacity {
		t.ring = append(t.ring, finished)
	} else {
		t.ring[t.cursor.Finished%uint64(t.capacity)] = finished
	}
	t.cursor.Finished++
}

// Connected notes a client's connection, until the returned function is called.
func (t *Table) Connected(pid int) (closed func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.peers[pid]++
	return sync.OnceFunc(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.peers[pid]--; t.peers[pid] == 0 {
			delete(t.peers, pid)
		}
	})
}

// InFlight returns the calls in flight, oldest first, and the present time on their clock.
func (t *Table) InFlight() ([]step.Call, time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.since(0), time.Since(t.epoch)
}

// LastRead is when the process last read the feed; zero if it is not connected.
func (t *Table) LastRead(pid int) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.lastRead[pid]
}

// Unread reports whether a connected observer has yet to confirm the latest finished call.
func (t *Table) Unread() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.lastRead) > 0 && t.handled < t.cursor.Finished
}

// find returns the index of a call in t.flights.
func (t *Table) find(id uint64) (int, bool) {
	return slices.BinarySearchFunc(t.flights, id, func(f *Flight, id uint64) int { return cmp.Compare(f.call.ID, id) })
}

// since copies the calls in flight that began after the one with that ID.
func (t *Table) since(id uint64) (calls []step.Call) {
	next := sort.Search(len(t.flights), func(i int) bool { return t.flights[i].call.ID > id })
	for _, f := range t.flights[next:] {
		calls = append(calls, f.call)
	}
	return calls
}

// read answers the observer with the given PID.
func (t *Table) read(pid int, from *cursor) state {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastRead[pid] = time.Now()
	s := state{
		Version: Version, Monotonic: monotonic(), Uptime: time.Since(t.epoch), Cursor: t.cursor,
		Peers: slices.Collect(maps.Keys(t.peers)), Relist: t.relist,
	}

	oldest := t.cursor.Finished - uint64(len(t.ring))
	var next cursor
	if from != nil && from.Finished <= t.cursor.Finished {
		next = *from
		t.handled = max(t.handled, next.Finished)
	}
	if t.handled < oldest {
		s.Missed, t.handled = oldest-t.handled, oldest
	}
	if from == nil || *from != next || next.Finished < oldest {
		s.Whole, next = true, cursor{Finished: oldest}
		s.Replayed = int(t.handled - oldest)
	}
	for n := next.Finished; n < t.cursor.Finished; n++ {
		s.Finished = append(s.Finished, t.ring[n%uint64(t.capacity)])
	}
	s.InFlight, t.shown = t.since(next.Begun), t.cursor.Begun

	for _, tally := range t.tallies {
		s.Tallies = append(s.Tallies, *tally)
	}
	clear(t.tallies)
	return s
}

// cut ends the call, if it is still in flight and can be cut.
func (t *Table) cut(c Cut) {
	var cut func(string)
	t.mu.Lock()
	if i, ok := t.find(c.ID); ok {
		cut = t.flights[i].cut
	}
	t.mu.Unlock()
	if cut != nil {
		cut(c.Message)
	}
}

// Serve answers one observer until it leaves, sends what is no request, or the connection is closed.
func (t *Table) Serve(conn net.Conn) {
	pid := socket.PeerPID(conn)
	t.serve(pid, conn)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.lastRead, pid)
}

func (t *Table) serve(pid int, conn io.ReadWriter) {
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, maxRequest)
	out := json.NewEncoder(conn)
	for lines.Scan() {
		var req request
		// Another version's fields may not fit this one's, which does not keep its number from being read.
		if err := json.Unmarshal(lines.Bytes(), &req); err != nil || req.Version != Version {
			if req.Version != Version {
				_ = out.Encode(state{Version: Version}) // the observer says what is wrong
			}
			return
		}
		for _, c := range req.Cuts {
			t.cut(c)
		}
		if out.Encode(t.read(pid, req.From)) != nil {
			return
		}
	}
}

package feed

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// ErrVersion means that the relay speaks a protocol that this build cannot read.
var ErrVersion = errors.New("the relay's feed has another version")

// maxCuts, with the bound on each message, keeps a request within maxRequest.
const maxCuts = 512

// Batch is what one read brought.
type Batch struct {
	Changes []step.Change // in order of time
	Tallies []step.Tally
	Peers   []int
	Relist  time.Time // zero if the sandboxes were never listed
	Missed  uint64
}

// Reader follows one relay.
type Reader struct {
	relay    int
	conn     io.ReadWriter
	limit    *io.LimitedReader // on the next line
	lines    *bufio.Reader
	epoch    time.Time // the relay's start, on this process's clock
	from     *cursor
	inFlight map[uint64]step.Call
	cuts     []Cut
}

// NewReader reads the feed on conn. relay tells its calls from those of other readers.
func NewReader(relay int, conn io.ReadWriter) *Reader {
	limit := &io.LimitedReader{R: conn}
	return &Reader{relay: relay, conn: conn, limit: limit, lines: bufio.NewReader(limit), inFlight: map[uint64]step.Call{}}
}

// Read sends the cuts and returns what has changed. After an error, only Close may be called.
func (r *Reader) Read(cuts []Cut) (Batch, error) {
	for _, c := range cuts {
		r.cuts = append(r.cuts, Cut{c.ID, safetext.Message(c.Message)})
	}
	n, asked := min(len(r.cuts), maxCuts), time.Now()
	if err := json.NewEncoder(r.conn).Encode(request{Version: Version, From: r.from, Cuts: r.cuts[:n]}); err != nil {
		return Batch{}, err
	}
	r.cuts = r.cuts[n:]
	r.limit.N = maxState
	line, err := r.lines.ReadBytes('\n')
	if len(line) == 0 { // one that was cut short fails to decode
		return Batch{}, err
	}
	received, clock := time.Now(), monotonic()
	var s state
	switch err := json.Unmarshal(line, &s); {
	case err != nil && (s.Version == Version || s.Version == 0):
		return Batch{}, fmt.Errorf("reading the relay's feed: %w", err)
	case s.Version != Version:
		return Batch{}, fmt.Errorf("%w: %d, not %d", ErrVersion, s.Version, Version)
	}
	// The epoch errs on the early side. A call that seemed to begin even a millisecond late would be younger than what
	// the runtime made for it, such as a pull's lease, and so would not be matched with that.
	transit := clock - s.Monotonic
	if exchange := received.Sub(asked); transit < 0 || transit > exchange {
		transit = exchange // the relay is on another clock, as in another time namespace
	}
	// Counting back from the present keeps the wall time right after that clock has stepped.
	r.epoch = received.Add(-min(s.Uptime+transit, received.Sub(r.epoch)))
	return r.apply(s), nil
}

func (r *Reader) apply(s state) Batch {
	r.from = &s.Cursor
	b := Batch{Tallies: s.Tallies, Peers: s.Peers, Missed: s.Missed}
	if s.Relist != 0 {
		b.Relist = r.epoch.Add(s.Relist)
	}
	begin := func(c step.Call, replayed bool) {
		if _, known := r.inFlight[c.ID]; !known {
			c.End = nil
			r.inFlight[c.ID] = c
			b.Changes = append(b.Changes, step.Change{Key: step.CallKey{Relay: r.relay, ID: c.ID}, Call: c, At: r.epoch.Add(c.Start), Replayed: replayed})
		}
	}

	endedBy := s.Uptime // a call that was missed had ended by then
	for i, c := range s.Finished {
		if c.End == nil {
			continue
		}
		endedBy = min(endedBy, c.End.At)
		begin(c, i < s.Replayed)
		at := r.epoch.Add(max(c.End.At, r.inFlight[c.ID].Start))
		delete(r.inFlight, c.ID)
		b.Changes = append(b.Changes, step.Change{Key: step.CallKey{Relay: r.relay, ID: c.ID}, Call: c, At: at, Replayed: i < s.Replayed})
	}
	if s.Whole {
		present := make(map[uint64]bool, len(s.InFlight))
		for _, c := range s.InFlight {
			present[c.ID] = true
		}
		for id, c := range r.inFlight {
			if !present[id] {
				b.Changes = append(b.Changes, r.endUnseen(c, r.epoch.Add(max(endedBy, c.Start))))
			}
		}
	}
	for _, c := range s.InFlight {
		begin(c, false)
	}
	slices.SortStableFunc(b.Changes, func(a, b step.Change) int { return a.At.Compare(b.At) })
	return b
}

// Close ends the calls that were in flight when the relay went away.
func (r *Reader) Close() []step.Change {
	var changes []step.Change
	now := time.Now()
	for _, c := range r.inFlight {
		changes = append(changes, r.endUnseen(c, now))
	}
	return changes
}

func (r *Reader) endUnseen(c step.Call, at time.Time) step.Change {
	delete(r.inFlight, c.ID)
	c.End = &step.End{Outcome: step.Error, Error: "crilens did not see how this call ended"}
	return step.Change{Key: step.CallKey{Relay: r.relay, ID: c.ID}, Call: c, At: at, Lost: true}
}

// scanEvery is how often the directory is searched for relays.
const scanEvery = time.Second

// Relays reads every relay in a directory. There are two while an old one finishes its calls.
type Relays struct {
	Reads   chan Read
	resting atomic.Bool

	mu       sync.Mutex
	followed map[int]*cuts // by PID
}

// Read is one relay's reply. When the relay has exited, a last one with Gone set ends its calls.
type Read struct {
	Batch
	Relay int
	Gone  bool
	// Asked is when the request was sent. The reply covers every call that had ended by then.
	Asked time.Time
}

// cuts wait for the next read of a relay. Each call is cut once, so there are no more than calls in flight.
type cuts struct {
	list []Cut
	wake chan struct{}
}

// NewRelays returns a reader that follows no directory yet.
func NewRelays() *Relays { return &Relays{Reads: make(chan Read), followed: map[int]*cuts{}} }

// Cut asks for a call to be ended. It never waits.
func (r *Relays) Cut(call step.CallKey, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c := r.followed[call.Relay]; c != nil {
		c.list = append(c.list, Cut{ID: call.ID, Message: message})
		c.signal()
	}
}

// Rest switches between polling the relays at step.RestPace and at step.Pace.
func (r *Relays) Rest(resting bool) {
	if was := r.resting.Swap(resting); was && !resting {
		r.Wake()
	}
}

// Wake polls the relays now.
func (r *Relays) Wake() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.followed {
		c.signal()
	}
}

func (c *cuts) signal() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Follow sends what the relays in dir say to Reads, until ctx ends.
func (r *Relays) Follow(ctx context.Context, dir string, log *slog.Logger) {
	var readers sync.WaitGroup
	defer readers.Wait()
	for ctx.Err() == nil {
		entries, _ := os.ReadDir(dir) // it may not be there yet
		for _, entry := range entries {
			pid, err := strconv.Atoi(entry.Name())
			if err != nil {
				continue
			}
			r.mu.Lock()
			if r.followed[pid] == nil {
				c := &cuts{wake: make(chan struct{}, 1)}
				r.followed[pid] = c
				readers.Go(func() { r.serve(ctx, filepath.Join(dir, entry.Name()), pid, c, log) })
			}
			r.mu.Unlock()
		}
		try.Pause(ctx, scanEvery)
	}
}

func (r *Relays) serve(ctx context.Context, socket string, pid int, c *cuts, log *slog.Logger) {
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.followed, pid)
	}()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return // it is about to listen, or was killed; the next relay to start removes its socket
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	reader := NewReader(pid, conn)
	for {
		r.mu.Lock()
		list := c.list
		c.list = nil
		r.mu.Unlock()
		asked := time.Now()
		batch, err := reader.Read(list)
		if err != nil {
			batch = Batch{Changes: reader.Close()}
		}
		select {
		case r.Reads <- Read{Batch: batch, Relay: pid, Gone: err != nil, Asked: asked}:
		case <-ctx.Done():
			return
		}
		if errors.Is(err, ErrVersion) {
			log.Warn("the calls of a relay cannot be followed", "pid", pid, "error", err)
			try.Pause(ctx, time.Minute)
		}
		if err != nil {
			return
		}
		period := step.Pace
		if r.resting.Load() && !slices.ContainsFunc(batch.Changes, func(c step.Change) bool { return !c.Call.Poll() }) {
			period = step.RestPace
		}
		select {
		case <-try.NextBeat(period):
		case <-c.wake:
		}
	}
}

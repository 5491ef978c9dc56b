package feed

import (
	"context"
	"errors"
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
)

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

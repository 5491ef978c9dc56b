package observer

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/crilens/crilens/internal/feed"
)

// scanEvery is how often the folder is searched for relays.
const scanEvery = time.Second

// relays reads every relay in a folder. There are two while an old one finishes its calls.
type relays struct {
	reads chan read
	// resting has them read at restPace.
	resting atomic.Bool

	mu       sync.Mutex
	followed map[int]*cuts // by PID
}

// read is what one relay said. The last one, after it has gone, ends its calls.
type read struct {
	feed.Batch
	relay int
	gone  bool
	// asked is when the question left. Every call that had ended by then is known to have.
	asked time.Time
}

// cuts wait for the next read of a relay. Each call is cut once, so there are no more than calls in flight.
type cuts struct {
	list []feed.Cut
	wake chan struct{}
}

func newRelays() *relays { return &relays{reads: make(chan read), followed: map[int]*cuts{}} }

// cut never waits.
func (r *relays) cut(call feed.Key, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if c := r.followed[call.Relay]; c != nil {
		c.list = append(c.list, feed.Cut{ID: call.ID, Message: message})
		c.signal()
	}
}

// wake has the relays read now rather than at their pace.
func (r *relays) wake() {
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

func (r *relays) follow(ctx context.Context, dir string, log *slog.Logger) {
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
		sleepToBeat(ctx, scanEvery)
	}
}

func (r *relays) serve(ctx context.Context, socket string, pid int, c *cuts, log *slog.Logger) {
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.followed, pid)
	}()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		// A relay that was killed leaves its socket behind. One that is new may be just about to listen.
		if info, statErr := os.Stat(socket); errors.Is(err, syscall.ECONNREFUSED) && statErr == nil && time.Since(info.ModTime()) > scanEvery {
			_ = os.Remove(socket)
		}
		return
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	reader := feed.NewReader(pid, conn)
	for {
		r.mu.Lock()
		list := c.list
		c.list = nil
		r.mu.Unlock()
		asked := time.Now()
		batch, err := reader.Read(list)
		if err != nil {
			batch = feed.Batch{Changes: reader.Close()}
		}
		select {
		case r.reads <- read{Batch: batch, relay: pid, gone: err != nil, asked: asked}:
		case <-ctx.Done():
			return
		}
		if errors.Is(err, feed.ErrVersion) {
			log.Warn("the calls of an older relay cannot be followed", "pid", pid, "error", err)
			sleep(ctx, time.Minute)
		}
		if err != nil {
			return
		}
		period := pace
		if r.resting.Load() && len(batch.Changes) == 0 {
			period = restPace
		}
		select {
		case <-nextBeat(period):
		case <-c.wake:
		}
	}
}

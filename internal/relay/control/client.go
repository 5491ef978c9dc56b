package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/crilens/crilens/internal/node/try"
)

// stateLimit is how long a relay may take to describe itself before it counts as silent.
const stateLimit = 3 * time.Second

// ErrNotRunning means that no relay serves.
var ErrNotRunning = errors.New("crilens is not running")

// Ask sends one request to the relay with that PID.
func (d Dir) Ask(ctx context.Context, pid int, request Request) (Reply, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", d.Socket(pid))
	if err != nil {
		return Reply{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	var reply Reply
	if err = json.NewEncoder(conn).Encode(request); err == nil {
		err = json.NewDecoder(io.LimitReader(conn, maxReply)).Decode(&reply)
	}
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	if err != nil {
		return Reply{}, fmt.Errorf("relay %d did not answer: %w", pid, err)
	}
	return reply, nil
}

// Relays describes the live relays, other than the caller.
func (d Dir) Relays(ctx context.Context) ([]State, error) {
	entries, err := os.ReadDir(string(d))
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w; run this as root", err)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, stateLimit)
	defer cancel()
	states := make([]State, len(entries))
	var asking sync.WaitGroup
	for i, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		asking.Go(func() {
			reply, err := d.Ask(ctx, pid, Request{Op: GetState})
			if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.EAGAIN) {
				reply.State = State{PID: pid, Role: Silent}
			}
			states[i] = reply.State
		})
	}
	asking.Wait()
	return slices.DeleteFunc(states, func(s State) bool { return s.PID == 0 }), nil
}

// Do sends a request to the serving relay, following it through a hand-over, and returns its refusal as an error.
func (d Dir) Do(ctx context.Context, request Request) (Reply, error) {
	const pause, tries = 100 * time.Millisecond, 20
	for attempt := 1; ; attempt++ {
		relays, err := d.Relays(ctx)
		if err != nil {
			return Reply{}, err
		}
		if relay, ok := Find(relays, Serving); ok {
			reply, err := d.Ask(ctx, relay.PID, request)
			if err == nil && reply.Error != "" {
				err = errors.New(reply.Error)
			}
			if !reply.Retry || attempt == tries {
				return reply, err
			}
		} else if relay, ok := Find(relays, Silent); ok {
			return Reply{}, fmt.Errorf("relay %d does not answer; it may be frozen", relay.PID)
		} else if len(relays) == 0 || attempt == tries {
			return Reply{}, fmt.Errorf("%w: no relay serves in %s", ErrNotRunning, d)
		}
		if !try.Sleep(ctx, pause) {
			return Reply{}, ctx.Err()
		}
	}
}

// Find returns the first relay in that role.
func Find(relays []State, role Role) (State, bool) {
	for _, relay := range relays {
		if relay.Role == role {
			return relay, true
		}
	}
	return State{}, false
}

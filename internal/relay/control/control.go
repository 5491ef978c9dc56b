// Package control is how commands and other relays speak to a relay: one JSON request and one reply per connection.
//
// Each relay has a socket of its own, so that one which only finishes its calls can still be asked about them. Relays
// of different versions meet here during an upgrade: fields are only added.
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
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/admin"
)

const (
	maxRequest = 4 << 10
	maxReply   = 1 << 20
	// ioLimit bounds the sending of a request or a reply, not the work between them.
	ioLimit = 5 * time.Second
)

// Dir is the directory with the relays' sockets.
type Dir string

// DirFor returns the directory of the relays that serve adminSocket.
func DirFor(adminSocket string) Dir { return Dir(strings.TrimSuffix(adminSocket, ".sock") + ".ctl") }

// Socket is the path on which the relay with that PID listens.
func (d Dir) Socket(pid int) string { return filepath.Join(string(d), strconv.Itoa(pid)) }

// Role is a relay's phase in its lifecycle.
type Role string

// The roles.
const (
	Starting Role = "starting" // a successor that has not yet taken over
	Serving  Role = "serving"
	Draining Role = "draining" // replaced, and finishing its calls
	Stopping Role = "stopping"
	Silent   Role = "silent" // it has a socket, but did not answer
)

// State describes a relay.
type State struct {
	PID     int    `json:"pid"`
	Version string `json:"version"`
	Role    Role   `json:"role"`
	// Observes is set in observe mode, where the process is no relay and does not serve Listen.
	Observes bool   `json:"observes,omitempty"`
	Listen   string `json:"listen"`
	Runtime  string `json:"runtime"`
	Image    string `json:"image,omitempty"`
	// Calls describes the calls in flight, or the first few of them.
	Calls []string `json:"calls,omitempty"`
}

// Op is what a request asks for.
type Op string

// The operations.
const (
	GetState Op = "state"
	// GetUsage has the relay count its goroutines and its heap.
	GetUsage Op = "usage"
	// Reload applies the config and the binary that are on disk.
	Reload Op = "reload"
	// Release makes clients dial again without failing a call, and keeps the config and the binary in force.
	Release Op = "release"
	// Stop ends a relay that is draining, along with its calls.
	Stop Op = "stop"
)

// Request is one command.
type Request struct {
	Op Op `json:"op"`
	// Force lets a reload replace the relay while an older one drains.
	Force bool `json:"force,omitempty"`
}

// Reply is sent once the outcome is known.
type Reply struct {
	// State is the answering relay's.
	State State `json:"state"`
	// Successor is the PID of the relay that took over, if one did.
	Successor int    `json:"successor,omitempty"`
	Error     string `json:"error,omitempty"`
	// Retry marks a request that came to a relay which is no longer, or not yet, the serving one.
	Retry bool `json:"retry,omitempty"`
	// Usage answers GetUsage.
	Usage admin.Usage `json:"usage,omitzero"`
}

// Serve answers requests until l is closed and every reply is sent.
func Serve(l net.Listener, answer func(Request) Reply) {
	var conns sync.WaitGroup
	defer conns.Wait()
	for {
		conn, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, for now
			time.Sleep(100 * time.Millisecond)
			continue
		}
		conns.Go(func() {
			defer conn.Close()
			_ = conn.SetReadDeadline(time.Now().Add(ioLimit))
			var request Request
			var reply Reply
			if err := json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&request); err != nil {
				reply.Error = "a request is one JSON object of at most 4 KiB: " + err.Error()
			} else {
				reply = answer(request)
			}
			_ = conn.SetWriteDeadline(time.Now().Add(ioLimit))
			_ = json.NewEncoder(conn).Encode(reply)
		})
	}
}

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

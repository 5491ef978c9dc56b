package supervisor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/crilens/crilens/systemd"
)

// Silence is counted in the relay's own ticks, so that a relay which was itself frozen or starved blames nobody.
const (
	tick          = 500 * time.Millisecond
	silentTicks   = 10
	startingTicks = 60
)

const (
	observerReadyLimit = 20 * time.Second
	// retireLimit is an observer's time to flush its spans and events.
	retireLimit = 3 * time.Second

	// An observer that dies is replaced at once, unless the last one also died young.
	youth      = 10 * time.Second
	minBackoff = 100 * time.Millisecond
	maxBackoff = 10 * time.Second
)

// post is all that it takes to start an observer.
type post struct {
	config         []byte
	admin, metrics *os.File
}

// keeper keeps one observer running. Its methods belong to one goroutine.
type keeper struct {
	log *slog.Logger
	// lastRead tells when a process last polled the feed, which is an observer's heartbeat.
	lastRead func(pid int) time.Time
	restarts atomic.Uint64

	dismiss  context.CancelFunc // ends the current watch
	watching sync.WaitGroup
	hurried  atomic.Bool
}

type observerProcess struct {
	cmd *exec.Cmd
	// ready gets the outcome of its start.
	ready  chan error
	exited chan struct{}
}

func (k *keeper) start(p post) (*observerProcess, error) {
	cmd := &exec.Cmd{
		Path: selfExe, Args: []string{os.Args[0], "observe"}, Env: systemd.ChildEnv(), Stderr: os.Stderr,
		// In a group of its own it misses a terminal's Ctrl-C, and goes on observing while the relay stops.
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setsid: true},
	}
	l, err := startLinked(cmd, p.admin, p.metrics)
	if err != nil {
		return nil, err
	}
	o := &observerProcess{cmd: cmd, ready: make(chan error, 1), exited: make(chan struct{})}
	brief := observerBrief{Config: p.config, Metrics: p.metrics != nil, Restarts: k.restarts.Load()}
	// Nobody waits for this goroutine: a process that is stuck in the kernel outlasts SIGKILL.
	go func() {
		o.ready <- awaitReady(l, brief, observerReadyLimit)
		l.close()
		_ = cmd.Wait()
		close(o.exited)
	}()
	return o, nil
}

// replace starts an observer and, only if it becomes ready, retires the one before.
func (k *keeper) replace(p post) error {
	o, err := k.start(p)
	if err == nil {
		if err = <-o.ready; err != nil {
			_ = o.cmd.Process.Kill()
		}
	}
	if err != nil {
		return fmt.Errorf("the new observer did not start: %w", err)
	}
	k.keep(p, o)
	return nil
}

// keep retires the current observer and looks after o, or after a new one if o is nil. It does not wait for either.
func (k *keeper) keep(p post, o *observerProcess) {
	k.retire()
	ctx, dismiss := context.WithCancel(context.Background())
	k.dismiss = dismiss
	k.watching.Go(func() { k.watch(ctx, p, o) })
}

// retire asks the current observer to end.
func (k *keeper) retire() {
	if k.dismiss != nil {
		k.dismiss()
	}
}

// hurry cuts short the time that retired observers have to flush.
func (k *keeper) hurry() { k.hurried.Store(true) }

// close returns when every observer has ended or has been killed.
func (k *keeper) close() {
	k.retire()
	k.watching.Wait()
}

func (k *keeper) watch(ctx context.Context, p post, o *observerProcess) {
	for backoff := time.Duration(0); ; o = nil {
		born := time.Now()
		var err error
		if o == nil {
			o, err = k.start(p)
		}
		if err == nil {
			err = k.outlive(ctx, o)
		}
		if ctx.Err() != nil {
			return
		}
		if time.Since(born) > youth {
			backoff = 0
		}
		k.restarts.Add(1)
		k.log.Warn("replacing the observer; calls are not affected", "reason", err, "in", backoff)
		select {
		case <-ctx.Done():
			return
		case <-time.After(backoff):
		}
		backoff = min(max(2*backoff, minBackoff), maxBackoff)
	}
}

// outlive returns the reason why o is no longer of use. By then it has ended or has been sent SIGKILL.
func (k *keeper) outlive(ctx context.Context, o *observerProcess) error {
	defer func() { _ = o.cmd.Process.Kill() }()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	pulse := heartbeat{left: startingTicks}
	for {
		select {
		case <-o.exited:
			return errors.New(o.cmd.ProcessState.String())
		case <-ticker.C:
			if !pulse.beats(k.lastRead(o.cmd.Process.Pid)) {
				return errors.New("it has stopped reading the feed")
			}
		case <-ctx.Done():
			_ = o.cmd.Process.Signal(syscall.SIGTERM)
			k.awaitExit(o)
			return ctx.Err()
		}
	}
}

func (k *keeper) awaitExit(o *observerProcess) {
	for deadline := time.Now().Add(retireLimit); time.Now().Before(deadline) && !k.hurried.Load(); {
		select {
		case <-o.exited:
			return
		case <-time.After(pollPause):
		}
	}
}

type heartbeat struct {
	last time.Time
	left int
}

// beats takes the latest sign of life, once per tick, and reports whether there is still hope.
func (h *heartbeat) beats(latest time.Time) bool {
	if latest.After(h.last) {
		h.last, h.left = latest, silentTicks
	} else {
		h.left--
	}
	return h.left > 0
}

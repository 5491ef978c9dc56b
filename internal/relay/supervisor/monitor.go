package supervisor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/systemd"
)

// A missing heartbeat is counted in ticks, not by the wall clock: if the relay itself was frozen or starved of CPU, the
// observer must not be killed for that time.
const (
	tick          = time.Second
	silentTicks   = 5
	startingTicks = 30
)

const (
	observerReadyLimit = 20 * time.Second
	// flushLimit is an observer's time to flush its spans and events.
	flushLimit = 3 * time.Second

	// An observer that ran for longer than stableAge is restarted at once. Repeated early exits back off.
	stableAge  = 10 * time.Second
	minBackoff = 100 * time.Millisecond
	maxBackoff = 10 * time.Second
)

// observerSpec is what an observer is started with.
type observerSpec struct {
	config         []byte
	admin, metrics *os.File
}

// A monitor keeps one observer running, and restarts it when it exits or hangs. One goroutine calls its methods.
type monitor struct {
	log *slog.Logger
	// lastRead tells when a process last polled the feed, which is an observer's heartbeat.
	lastRead func(pid int) time.Time
	restarts atomic.Uint64

	// terminate asks the current observer to exit.
	terminate context.CancelFunc
	watching  sync.WaitGroup
	// skipFlush ends mayFlush. Observers that are exiting are then killed at once.
	mayFlush  context.Context
	skipFlush context.CancelFunc
}

type observerProcess struct {
	cmd *exec.Cmd
	// ready gets the outcome of its start.
	ready  chan error
	exited chan struct{}
}

func (m *monitor) start(spec observerSpec) (*observerProcess, error) {
	cmd := &exec.Cmd{
		Path: selfExe, Args: []string{os.Args[0], "observe"}, Env: append(systemd.ChildEnv(), systemd.TracingEnv()...), Stderr: os.Stderr,
		// In a group of its own it misses a terminal's Ctrl-C, and goes on observing while the relay stops.
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setsid: true},
	}
	l, err := startLinked(cmd, spec.admin, spec.metrics)
	if err != nil {
		return nil, err
	}
	o := &observerProcess{cmd: cmd, ready: make(chan error, 1), exited: make(chan struct{})}
	first := observerInit{Config: spec.config, Metrics: spec.metrics != nil, Restarts: m.restarts.Load()}
	// Nobody waits for this goroutine: a process that is stuck in the kernel outlasts SIGKILL.
	go func() {
		o.ready <- awaitReady(l, first, observerReadyLimit)
		l.close()
		_ = cmd.Wait()
		close(o.exited)
	}()
	return o, nil
}

// replace starts an observer and, only if it becomes ready, stops the previous one.
func (m *monitor) replace(spec observerSpec) error {
	o, err := m.start(spec)
	if err == nil {
		if err = <-o.ready; err != nil {
			_ = o.cmd.Process.Kill()
		}
	}
	if err != nil {
		return fmt.Errorf("the new observer did not start: %w", err)
	}
	m.supervise(spec, o)
	return nil
}

// supervise stops the current observer and monitors o, or a new one if o is nil. It does not wait for either.
func (m *monitor) supervise(spec observerSpec, o *observerProcess) {
	m.terminate()
	ctx, cancel := context.WithCancel(context.Background())
	m.terminate = cancel
	m.watching.Go(func() { m.watch(ctx, spec, o) })
}

// close returns when every observer has ended or has been killed.
func (m *monitor) close() {
	m.terminate()
	m.watching.Wait()
}

func (m *monitor) watch(ctx context.Context, spec observerSpec, o *observerProcess) {
	for backoff := time.Duration(0); ; o = nil {
		started := time.Now()
		var err error
		if o == nil {
			o, err = m.start(spec)
		}
		if err == nil {
			err = m.await(ctx, o)
		}
		if ctx.Err() != nil {
			return
		}
		if time.Since(started) > stableAge {
			backoff = 0
		}
		m.restarts.Add(1)
		m.log.Warn("replacing the observer; calls are not affected", "reason", err, "in", backoff)
		if !try.Sleep(ctx, backoff) {
			return
		}
		backoff = min(max(2*backoff, minBackoff), maxBackoff)
	}
}

// await blocks until o exits or hangs, or ctx ends, and returns which. By then o has exited or has been sent SIGKILL.
func (m *monitor) await(ctx context.Context, o *observerProcess) error {
	defer func() { _ = o.cmd.Process.Kill() }()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	pulse := heartbeat{left: startingTicks}
	for {
		select {
		case <-o.exited:
			return errors.New(o.cmd.ProcessState.String())
		case <-ticker.C:
			if !pulse.alive(m.lastRead(o.cmd.Process.Pid)) {
				return errors.New("it has stopped reading the feed")
			}
		case <-ctx.Done():
			_ = o.cmd.Process.Signal(syscall.SIGTERM)
			select {
			case <-o.exited:
			case <-m.mayFlush.Done():
			case <-time.After(flushLimit):
			}
			return ctx.Err()
		}
	}
}

type heartbeat struct {
	last time.Time
	left int
}

// alive is called once per tick with the time of the latest heartbeat, and reports false once too many are missed.
func (h *heartbeat) alive(latest time.Time) bool {
	if latest.After(h.last) {
		h.last, h.left = latest, silentTicks
	} else {
		h.left--
	}
	return h.left > 0
}

// observerInit is the first and only message from a relay to its observer.
type observerInit struct {
	Config   []byte `json:"config"`
	Metrics  bool   `json:"metrics"`
	Restarts uint64 `json:"restarts"`
}

// ObserverOptions are what a relay gives its observer.
type ObserverOptions struct {
	Config   *config.Config
	FeedDir  string
	Restarts uint64
	// Metrics is nil without a metrics port.
	Admin, Metrics net.Listener
	// Ready tells the relay that this observer can replace the previous one.
	Ready func()
}

// Observe is the main function of the process that a relay starts as "crilens observe". The context given to run ends
// when the relay sends SIGTERM.
func Observe(run func(context.Context, ObserverOptions) error) (err error) {
	var first observerInit
	relay, err := parentLink(&first)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			relay.fail(err)
		}
	}()
	survivePipeErrors()
	dropOOMProtection()
	renice(relayNice, 0)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	cfg, err := config.Parse("the relay's configuration", first.Config)
	if err != nil {
		return err
	}
	own := sockets{admin: inherited(adminFD)}
	if first.Metrics {
		own.metrics = inherited(metricsFD)
	}
	o, err := own.observerOptions(cfg)
	own.close()
	if err != nil {
		return err
	}
	o.FeedDir, o.Restarts = feedDir(cfg.AdminSocket), first.Restarts
	o.Ready = func() { _ = send(relay, report{}) }
	return run(ctx, o)
}

// observerOptions gives an observer listeners of its own on the admin and metrics sockets.
func (s *sockets) observerOptions(cfg *config.Config) (o ObserverOptions, err error) {
	o.Config = cfg
	if o.Admin, err = net.FileListener(s.admin); err != nil || s.metrics == nil {
		return o, err
	}
	if o.Metrics, err = net.FileListener(s.metrics); err != nil {
		_ = o.Admin.Close()
	}
	return o, err
}

// survivePipeErrors turns a write to a closed standard error into an error. Children would inherit SIG_IGN.
func survivePipeErrors() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }

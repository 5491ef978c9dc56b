// Package supervisor implements "crilens run": it starts the relay, keeps an observer beside it, reloads, hands
// over to a successor and stops. In observe mode it runs the observer alone.
//
// One goroutine owns a relay's state and takes one request at a time. Forwarding, the watchdog and the monitor of the
// observer never wait for it.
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
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/proxy"
	"github.com/crilens/crilens/systemd"
	"github.com/crilens/crilens/tracing"
)

const (
	selfCheckLimit = 10 * time.Second
	metricsRetry   = 5 * time.Second
	// maxCallsShown bounds the calls that a state lists.
	maxCallsShown = 10
)

// Options are what the command gives Run and RunObserver.
type Options struct {
	// Load reads the configuration afresh.
	Load    func() (*config.Config, error)
	Version string
	// Log must never block.
	Log *slog.Logger
	// Observe and Retire are for RunObserver. Retire removes the observer's conditions from the node and its pods.
	Observe func(context.Context, ObserverOptions) error
	Retire  func(context.Context, *config.Config) error
}

type supervisor struct {
	Options
	cfg *config.Config
	// detected means that the config did not name the runtime.
	detected bool
	// binary is the path at which a reload looks for a new binary.
	binary  string
	sockets sockets
	relay   *proxy.Relay
	monitor monitor

	dir      control.Dir
	control  net.Listener
	state    atomic.Pointer[control.State]
	commands chan command
	// retired is closed when this relay takes no more commands.
	retired chan struct{}
	// stopOrdered ends when a newer relay tells this one to stop.
	stopOrdered    context.Context
	orderStop      context.CancelFunc
	stops, hangups chan os.Signal
	stopAsked      bool
	failed         chan error
	running        sync.WaitGroup
}

type command struct {
	control.Request
	reply chan control.Reply
}

func newSupervisor(opts Options) *supervisor {
	s := &supervisor{
		Options: opts, commands: make(chan command), retired: make(chan struct{}),
		stops: make(chan os.Signal, 2), hangups: make(chan os.Signal, 1), failed: make(chan error, 1),
	}
	s.stopOrdered, s.orderStop = context.WithCancel(context.Background())
	s.monitor.terminate = func() {}
	s.monitor.mayFlush, s.monitor.skipFlush = context.WithCancel(context.Background())
	survivePipeErrors()
	signal.Notify(s.hangups, syscall.SIGHUP)
	return s
}

// IsSuccessor reports whether a relay has started this process to take over from it.
func IsSuccessor() bool { return os.Getenv(successorVar) != "" }

// Run serves until SIGTERM or SIGINT, or until a successor has taken over and the last call has ended.
func Run(opts Options) error {
	s := newSupervisor(opts)
	renice(0, relayNice)
	signal.Notify(s.stops, syscall.SIGTERM, syscall.SIGINT)

	first := !IsSuccessor()
	start := s.takeOver
	if first {
		start = s.startFirst
	}
	if err := start(); err != nil {
		s.close()
		return err
	}
	s.Log.Info("relaying", "listen", s.cfg.Listen, "runtime", s.cfg.RuntimeEndpoint, "pid", os.Getpid(), "version", s.Version)
	replaced, err := s.serve()
	if !replaced {
		s.stop()
		return err
	}
	stay := first && !systemd.Listens()
	// A stop that came during the hand-over was meant for the service, not just for this process.
	s.drain(stay || len(s.stops) > 0)
	if stay {
		return s.forwardSignals()
	}
	return nil
}

func (s *supervisor) startFirst() (err error) {
	if s.cfg, s.detected, err = s.load(nil); err != nil {
		return err
	}
	if err := checkStart(s.cfg); err != nil {
		return err
	}
	s.binary = ownPath()
	if s.sockets, err = openSockets(s.cfg); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			s.sockets.unlink(s.cfg)
		}
	}()
	s.openMetrics()
	if err := s.prepare(); err != nil {
		return err
	}
	if err := s.accept(); err != nil {
		return err
	}
	s.monitor.supervise(specFor(s.cfg, s.sockets), nil)
	s.setRole(control.Serving)
	return systemd.Ready()
}

// ownPath leaves symlinks in the binary's path unresolved, since an upgrade may repoint them.
func ownPath() string {
	path, err := exec.LookPath(os.Args[0])
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err != nil || !socket.SameFile(path, selfExe) {
		path, _ = os.Executable()
	}
	return path
}

// prepare makes the relay and its own two sockets, but takes no call yet.
func (s *supervisor) prepare() (err error) {
	s.relay, err = proxy.New(proxy.Options{
		Runtime: s.cfg.RuntimeEndpoint, Image: s.cfg.ImageEndpoint, Trace: tracing.Enabled(s.cfg.Tracing.Endpoint, systemd.TracingEnv()...),
	})
	if err != nil {
		return err
	}
	s.monitor.log, s.monitor.lastRead = s.Log, s.relay.LastRead
	if err := s.serveControl(control.Starting); err != nil {
		return err
	}
	feed, err := listenOwn(feedDir(s.cfg.AdminSocket))
	if err != nil {
		return err
	}
	s.running.Go(func() {
		defer os.Remove(feed.Addr().String())
		_ = s.relay.ServeFeed(feed)
	})
	return nil
}

// serveControl starts to answer commands and other relays.
func (s *supervisor) serveControl(role control.Role) error {
	s.dir = control.DirFor(s.cfg.AdminSocket)
	s.setRole(role)
	l, err := listenOwn(string(s.dir))
	if err != nil {
		return err
	}
	s.control = l
	s.running.Go(func() { control.Serve(l, s.answer) })
	return nil
}

// accept starts to take calls, and returns once this process has answered one on the socket that the kubelet dials.
func (s *supervisor) accept() error {
	l, err := net.FileListener(s.sockets.proxy)
	if err != nil {
		return err
	}
	s.running.Go(func() { s.failed <- s.relay.Serve(l) })
	ctx, cancel := context.WithTimeout(context.Background(), selfCheckLimit)
	defer cancel()
	for {
		// A predecessor accepts on the same socket, and wins about every other try.
		pid, err := proxy.Ping(ctx, s.cfg.Listen)
		if err == nil && pid == os.Getpid() {
			return nil
		}
		if ctx.Err() != nil {
			return errors.Join(fmt.Errorf("the relay does not answer on %s", s.cfg.Listen), err)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// serve takes commands until the relay is replaced or has to stop.
func (s *supervisor) serve() (replaced bool, err error) {
	defer close(s.retired)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	listen := s.cfg.Listen
	s.running.Go(func() { s.feedWatchdog(ctx, listen) })
	retry := time.NewTicker(metricsRetry)
	defer retry.Stop()
	for !replaced {
		select {
		case c := <-s.commands:
			reply := s.execute(c.Request)
			c.reply <- reply
			replaced = reply.Successor != 0
		case <-s.hangups:
			replaced = s.execute(control.Request{Op: control.Reload}).Successor != 0
		case <-retry.C:
			if s.retryMetrics() {
				s.monitor.supervise(specFor(s.cfg, s.sockets), nil)
			}
		case <-s.stops:
			return false, nil
		case err := <-s.failed:
			return false, errors.Join(errors.New("the relay has stopped accepting calls"), err)
		}
	}
	return true, nil
}

// feedWatchdog notifies systemd's watchdog only after a ping that the relay answers by itself. So a hung relay is
// killed, and a relay in front of a hung runtime is not.
func (s *supervisor) feedWatchdog(ctx context.Context, socket string) {
	limit := systemd.Watchdog()
	for limit > 0 && ctx.Err() == nil {
		pingCtx, cancel := context.WithTimeout(ctx, limit/2)
		_, err := proxy.Ping(pingCtx, socket)
		cancel()
		if err == nil {
			err = systemd.Alive()
		}
		if err != nil && ctx.Err() == nil {
			s.Log.Error("the relay failed its own check", "error", err)
		}
		try.Sleep(ctx, limit/4)
	}
}

// openMetrics only warns, as a port that is busy must not hold up a start or an upgrade.
func (s *supervisor) openMetrics() {
	var err error
	if s.sockets.metrics, err = listenMetrics(s.cfg.MetricsAddress); err != nil {
		s.Log.Warn("running without the metrics port until it is free", "error", err)
	}
}

// retryMetrics reports whether it has opened a port that was busy, which takes a new observer to serve.
func (s *supervisor) retryMetrics() bool {
	if s.sockets.metrics != nil {
		return false
	}
	if s.sockets.metrics, _ = listenMetrics(s.cfg.MetricsAddress); s.sockets.metrics != nil {
		s.Log.Info("the metrics port is free now", "address", s.cfg.MetricsAddress)
	}
	return s.sockets.metrics != nil
}

func specFor(cfg *config.Config, s sockets) observerSpec {
	return observerSpec{config: cfg.Marshal(), admin: s.admin, metrics: s.metrics}
}

// answer runs on the goroutine of a control connection.
func (s *supervisor) answer(request control.Request) control.Reply {
	var reply control.Reply
	switch request.Op {
	case control.GetState:
	case control.GetUsage:
		reply.Usage = admin.Measure()
	case control.Stop:
		s.orderStop()
	case control.Reload, control.Release:
		reply = s.command(request)
	default:
		reply.Error = fmt.Sprintf("crilens does not know the request %q", request.Op)
	}
	reply.State = *s.state.Load()
	if s.relay != nil {
		reply.State.Calls = s.calls()
	}
	return reply
}

// command passes a request to the goroutine that owns the state, and waits for the outcome.
func (s *supervisor) command(request control.Request) control.Reply {
	c := command{request, make(chan control.Reply, 1)}
	select {
	case s.commands <- c:
		return <-c.reply
	case <-s.retired:
		return control.Reply{Error: "crilens is being replaced or stopped", Retry: true}
	}
}

func (s *supervisor) calls() []string {
	calls := s.relay.Calls()
	if len(calls) > maxCallsShown {
		calls = append(calls[:maxCallsShown], fmt.Sprintf("and %d more", len(calls)-maxCallsShown))
	}
	return calls
}

func (s *supervisor) setRole(role control.Role) {
	s.state.Store(&control.State{
		PID: os.Getpid(), Version: s.Version, Role: role, Observes: s.cfg.Mode == config.Observe,
		Listen: s.cfg.Listen, Runtime: s.cfg.RuntimeEndpoint, Image: s.cfg.ImageEndpoint,
	})
}

// close ends whatever has been started.
func (s *supervisor) close() {
	s.monitor.close()
	s.sockets.close()
	if s.relay != nil {
		s.relay.Close()
	}
	if s.control != nil {
		_ = os.Remove(s.control.Addr().String())
		_ = s.control.Close()
	}
	s.running.Wait()
}

// relayNice shortens the relay's wait in the run queue. It needs little CPU, but is scheduled twice for each call, and the
// kubelet makes many calls one after the other: on a busy node those waits would add up.
const relayNice = -10

// renice moves this process from one nice value to another, if it may. Any other value was the operator's choice.
func renice(from, to int) {
	// Nice is per thread, and a new thread inherits its creator's. So repeat until a pass changes no thread.
	for changed := true; changed; {
		changed = false
		threads, _ := os.ReadDir("/proc/self/task")
		for _, thread := range threads {
			tid, _ := strconv.Atoi(thread.Name())
			// The system call answers 20 minus the value.
			if priority, err := unix.Getpriority(unix.PRIO_PROCESS, tid); err == nil && 20-priority == from {
				changed = unix.Setpriority(unix.PRIO_PROCESS, tid, to) == nil || changed
			}
		}
	}
}

// dropOOMProtection leaves the observer to the OOM killer like any other daemon: it can be replaced at no cost.
func dropOOMProtection() {
	const path = "/proc/self/oom_score_adj"
	if adj, _ := os.ReadFile(path); strings.HasPrefix(string(adj), "-") {
		_ = os.WriteFile(path, []byte("0"), 0)
	}
}

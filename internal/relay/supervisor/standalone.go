package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

const (
	// The observer is asked for its health every checkEvery. After missedChecks in a row, the process gives up.
	checkEvery, missedChecks = 10 * time.Second, 3
)

// Observer is what RunObserver runs.
type Observer struct {
	Run func(context.Context, ObserverOptions) error
	// Retire takes the observer's conditions off the node and its pods.
	Retire func(context.Context, *config.Config) error
}

// standalone is "crilens run" in observe mode. With no call at stake it needs no second process: if the observer hangs,
// the process exits, and systemd or the kubelet starts another. It uses those parts of a supervisor that need no relay.
type standalone struct {
	supervisor
	observer Observer
	// stopObserver returns once the current observer has left its checkpoint.
	stopObserver func()
}

// RunObserver observes without a relay until ctx ends. SIGHUP and "crilens reload" apply a new configuration.
func RunObserver(ctx context.Context, opts Options, observer Observer) (err error) {
	s := &standalone{observer: observer, supervisor: supervisor{
		Options: opts, binary: ownPath(), commands: make(chan command), retired: make(chan struct{}),
		hangups: make(chan os.Signal, 1), failed: make(chan error, 1),
	}}
	survivePipeErrors()
	signal.Notify(s.hangups, syscall.SIGHUP)
	// The kubelet would wait on that socket for ever. After a failed start, the units send it to the runtime.
	if l, err := systemd.Listener(); l != nil || err != nil {
		return errors.New(`the mode is observe, but this service was installed as a proxy; run "crilens install" to change it`)
	}
	if s.cfg, s.detected, err = s.load(nil); err != nil {
		return err
	}
	defer s.close()
	if err := s.listen(); err != nil {
		return err
	}
	defer os.Remove(s.cfg.AdminSocket)
	defer close(s.retired)
	if err := s.startObserver(); err != nil {
		return err
	}
	s.Log.Info("observing", "runtime", s.cfg.RuntimeEndpoint, "pid", os.Getpid(), "version", s.Version)
	if err := errors.Join(s.systemd.Ready(), s.serve(ctx)); err != nil {
		return err
	}
	s.stopObserver()
	// Nothing says that another observer will come, and a condition that nobody keeps would soon be false.
	return observer.Retire(context.WithoutCancel(ctx), s.cfg)
}

func (s *standalone) listen() error {
	l, err := listenAdmin(s.cfg)
	if err != nil {
		return fmt.Errorf("admin socket: %w", err)
	}
	defer l.Close()
	if s.sockets.admin, err = fileOf(l); err != nil {
		return err
	}
	if s.sockets.metrics, err = listenMetrics(s.cfg.MetricsAddress); err != nil {
		s.Log.Warn("observing without the metrics port until it is free", "error", err)
	}
	s.setRole(control.Serving)
	commands, err := listenOwn(string(control.DirFor(s.cfg.AdminSocket)))
	if err != nil {
		return err
	}
	s.control = commands
	s.running.Go(func() { control.Serve(commands, s.answer) })
	return nil
}

func (s *standalone) startObserver() (err error) {
	o := ObserverOptions{Config: s.cfg}
	if o.Admin, err = net.FileListener(s.sockets.admin); err != nil {
		return err
	}
	if s.sockets.metrics != nil {
		if o.Metrics, err = net.FileListener(s.sockets.metrics); err != nil {
			return errors.Join(err, o.Admin.Close())
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	// An observer that hangs is not waited for.
	go func() {
		defer close(ended)
		if err := s.observer.Run(ctx, o); ctx.Err() == nil {
			s.failed <- err
		}
	}()
	s.stopObserver = sync.OnceFunc(func() {
		cancel()
		select {
		case <-ended:
		case <-time.After(flushLimit):
		}
	})
	return nil
}

// serve takes commands until ctx ends or the observer fails.
func (s *standalone) serve(ctx context.Context) error {
	check := time.NewTicker(checkEvery)
	defer check.Stop()
	for missed := 0; ; {
		select {
		case <-ctx.Done():
			return nil
		case err := <-s.failed:
			return fmt.Errorf("the observer has ended: %w", err)
		case c := <-s.commands:
			c.reply <- s.execute(c.Op)
		case <-s.hangups:
			s.execute(control.Reload)
		case <-check.C:
			if _, err := admin.NewClient(s.cfg.AdminSocket).Health(ctx); err == nil {
				missed = 0
				_ = s.systemd.Alive()
			} else if missed++; missed == missedChecks {
				return fmt.Errorf("the observer does not answer: %w", err)
			}
			if s.sockets.metrics == nil {
				if s.sockets.metrics, _ = listenMetrics(s.cfg.MetricsAddress); s.sockets.metrics != nil {
					s.restartObserver()
				}
			}
		}
	}
}

func (s *standalone) restartObserver() {
	s.stopObserver()
	if err := s.startObserver(); err != nil {
		s.failed <- err
	}
}

func (s *standalone) execute(op control.Op) control.Reply {
	if op == control.Release {
		return control.Reply{} // it has no client to send away
	}
	if err := s.reload(); err != nil {
		s.Log.Error("reload failed; carrying on as before", "error", err)
		return control.Reply{Error: err.Error()}
	}
	s.Log.Info("reloaded the configuration")
	return control.Reply{}
}

func (s *standalone) reload() error {
	if !sameFile(s.binary, selfExe) {
		return errors.New(`the binary has changed, and in observe mode that takes a restart, which touches no call: "systemctl restart crilens"`)
	}
	cfg, detected, err := s.load(s.state.Load())
	if err != nil {
		return err
	}
	if err := checkChange(s.state.Load(), s.cfg.AdminSocket, cfg); err != nil {
		return err
	}
	if cfg.MetricsAddress != s.cfg.MetricsAddress {
		moved, err := listenMetrics(cfg.MetricsAddress)
		if err != nil {
			return err
		}
		defer s.sockets.metrics.Close()
		s.sockets.metrics = moved
	}
	s.cfg, s.detected = cfg, detected
	s.setRole(control.Serving)
	s.restartObserver()
	return nil
}

// answer runs on the goroutine of a control connection.
func (s *standalone) answer(request control.Request) control.Reply {
	var reply control.Reply
	switch request.Op {
	case control.GetState:
	case control.GetUsage:
		reply.Usage = admin.Measure()
	case control.Reload, control.Release:
		reply = s.command(request)
	default:
		reply.Error = fmt.Sprintf("in observe mode crilens does not know the request %q", request.Op)
	}
	reply.State = *s.state.Load()
	return reply
}

package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

// The observer is asked for its health every checkEvery. After missedChecks in a row, the process gives up.
const checkEvery, missedChecks = 10 * time.Second, 3

// standalone is "crilens run" in observe mode. It relays no calls, so it needs no second process: if the observer hangs,
// the process exits, and systemd or the kubelet starts another. It uses those parts of a supervisor that need no relay.
type standalone struct {
	*supervisor
	// stopObserver returns once the current observer has left its checkpoint.
	stopObserver func()
}

// RunObserver observes without a relay until ctx ends. SIGHUP and "crilens reload" apply a new configuration.
func RunObserver(ctx context.Context, opts Options) (err error) {
	s := &standalone{supervisor: newSupervisor(opts)}
	s.binary = ownPath()
	// The kubelet would wait on that socket for ever. After a failed start, the units send it to the runtime.
	if l, err := systemd.Listener(); l != nil || err != nil {
		return errors.New(`the mode is observe, but this service was installed as a proxy; run "crilens install" to change it`)
	}
	if s.cfg, s.detected, err = s.load(nil); err != nil {
		return err
	}
	defer s.close()
	if s.sockets.admin, err = listenAdmin(s.cfg); err != nil {
		return fmt.Errorf("admin socket: %w", err)
	}
	s.openMetrics()
	if err := s.serveControl(control.Serving); err != nil {
		return err
	}
	defer os.Remove(s.cfg.AdminSocket)
	defer close(s.retired)
	if err := s.startObserver(); err != nil {
		return err
	}
	s.Log.Info("observing", "runtime", s.cfg.RuntimeEndpoint, "pid", os.Getpid(), "version", s.Version)
	if err := errors.Join(systemd.Ready(), s.serve(ctx)); err != nil {
		return err
	}
	s.stopObserver()
	// No observer may follow, and conditions that nobody updates would go stale.
	return s.Retire(context.WithoutCancel(ctx), s.cfg)
}

func (s *standalone) startObserver() error {
	o, err := s.sockets.observerOptions(s.cfg)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	// An observer that hangs is not waited for.
	go func() {
		defer close(ended)
		if err := s.Observe(ctx, o); ctx.Err() == nil {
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
			if c.Op == control.Release {
				c.reply <- control.Reply{} // it has no client to send away
			} else {
				c.reply <- s.finishReload(0, s.reload())
			}
		case <-s.hangups:
			s.finishReload(0, s.reload())
		case <-check.C:
			if _, err := admin.NewClient(s.cfg.AdminSocket).Health(ctx); err == nil {
				missed = 0
				_ = systemd.Alive()
			} else if missed++; missed == missedChecks {
				return fmt.Errorf("the observer does not answer: %w", err)
			}
			if s.retryMetrics() {
				s.restartObserver()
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

func (s *standalone) reload() error {
	if !socket.SameFile(s.binary, selfExe) {
		return errors.New(`the binary has changed, and in observe mode that takes a restart, which touches no call: "systemctl restart crilens"`)
	}
	cfg, detected, err := s.loadChange()
	if err != nil {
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

package supervisor

import (
	"context"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/crilens/crilens/config"
)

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

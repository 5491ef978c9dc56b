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

	a := ObserverOptions{Restarts: first.Restarts, Ready: func() { _ = send(relay, report{}) }}
	if a.Config, err = config.Parse("the relay's configuration", first.Config); err != nil {
		return err
	}
	a.FeedDir = feedDir(a.Config.AdminSocket)
	if a.Admin, err = inheritedListener(adminFD); err != nil {
		return err
	}
	if first.Metrics {
		if a.Metrics, err = inheritedListener(metricsFD); err != nil {
			return err
		}
	}
	return run(ctx, a)
}

func inheritedListener(fd int) (net.Listener, error) {
	f := inherited(fd)
	defer f.Close()
	return net.FileListener(f)
}

// survivePipeErrors turns a write to a closed standard error into an error. Children would inherit SIG_IGN.
func survivePipeErrors() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }

package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

// BypassOn sends the kubelet straight to the runtime, and keeps it there through crashes and boots.
func BypassOn(ctx context.Context, o Options) error {
	_, unlock, err := lockProxy()
	if err != nil {
		return err
	}
	defer unlock()
	if err := writeFile(systemd.BypassFile, []byte("\"crilens bypass off\" removes this file.\n"), 0o644); err != nil {
		return err
	}
	if err := o.goDirect(ctx); err != nil {
		return fmt.Errorf(`the bypass is on, but the kubelet may still be connected to the relay; "systemctl restart crilens" ends that: %w`, err)
	}
	o.say(`The kubelet's new calls go straight to the runtime until "crilens bypass off".`)
	err = awaitDirect(ctx, o.Timeout, o.CheckKubelet)
	relays, _ := control.DirFor(o.Config.AdminSocket).Relays(ctx)
	for _, relay := range relays {
		if len(relay.Calls) > 0 {
			o.say("Process %d is still finishing these calls:\n  %s", relay.PID, strings.Join(relay.Calls, "\n  "))
		}
	}
	if err != nil {
		err = fmt.Errorf(`the bypass is on, but %w; "systemctl restart crilens" ends that, and fails its calls in flight`, err)
	}
	return errors.Join(err, Retire(ctx, o.Config))
}

// awaitDirect waits until the observer no longer reports the kubelet as connected, since "bypass off", doctor, the node
// condition and the chart's pod all rely on that. The answer must hold for settleTime: the observer has just started,
// and may yet find the kubelet on the old relay. An observer that does not answer is not an error.
func awaitDirect(ctx context.Context, limit time.Duration, checkKubelet func(context.Context) error) error {
	connected := time.Now()
	return poll(ctx, limit+settleTime, func(ctx context.Context) error {
		if checkKubelet(ctx) == nil {
			connected = time.Now()
		}
		if time.Since(connected) < settleTime {
			return errors.New("the kubelet may still be connected to a relay")
		}
		return nil
	})
}

// BypassOff points the symlink at the relay again. A kubelet that is connected to the runtime follows only when it
// restarts, which happens if confirm returns true.
func BypassOff(ctx context.Context, o Options, confirm func() bool) error {
	r, unlock, err := lockProxy()
	if err != nil {
		return err
	}
	defer unlock()
	if err := os.Remove(systemd.BypassFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := startService(ctx); err != nil {
		return err
	}
	connected, err := o.connected(ctx)
	if err != nil {
		return fmt.Errorf("the bypass is off, but the kubelet's route is not known: %w", err)
	}
	if !connected {
		o.say("The bypass is off, but the kubelet keeps its direct connection until it restarts.")
		if r.KubeletUnit == "" {
			o.say("crilens does not know this node's kubelet unit; restart it yourself.")
			return nil
		}
		if !confirm() {
			o.say(`To restart it, run "crilens bypass off --restart-kubelet".`)
			return nil
		}
		if err := o.restartKubelet(ctx); err != nil {
			return err
		}
	}
	o.say("The kubelet's calls come through crilens.")
	return nil
}

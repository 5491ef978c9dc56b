package install

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

// installObserver installs the service in observe mode, in place of the proxy if that is installed.
func (o Options) installObserver(ctx context.Context, h host, r *record) error {
	p, err := makePlan(o, h, r)
	if err != nil {
		return err
	}
	proxied := r.Link != ""
	if proxied {
		if err := o.refuseManualRedirect(ctx, r); err != nil {
			return err
		}
	}
	p.print(o.Out)
	for _, e := range r.Edits {
		o.say("restore  %s", e.Path)
	}
	if o.say("start    %s in observe mode; the kubelet is not restarted\n", systemd.Service); o.DryRun {
		o.say("This was a dry run; nothing was changed.")
		return nil
	}
	if proxied {
		if err := o.removeProxy(ctx, r); err != nil {
			return err
		}
	}
	fresh := !r.Observe && !proxied
	if err := o.startObserver(ctx, r, p); err != nil && fresh {
		return o.rollBack(ctx, r, err)
	} else if err != nil {
		return err
	}
	o.say(`crilens observes this node, and the kubelet goes straight to the runtime. Try "crilens status".`)
	return nil
}

// inObserveMode returns the same node in observe mode.
func inObserveMode(n systemd.Node) systemd.Node {
	return systemd.Node{Binary: n.Binary, UnitDir: n.UnitDir, Runtime: n.Runtime, Observe: true}
}

func (o Options) startObserver(ctx context.Context, r *record, p *plan) error {
	if err := r.write(ctx, p); err != nil || !systemdRunning() {
		return err
	}
	if stillBooting(ctx) {
		return systemctl(ctx, "start", "--no-block", systemd.Service)
	}
	_ = systemctl(ctx, "reset-failed", systemd.Service)
	if err := systemctl(ctx, "restart", systemd.Service); err != nil {
		return fmt.Errorf(`crilens did not start; "journalctl -u crilens" says why: %w`, err)
	}
	return poll(ctx, o.Timeout, func(ctx context.Context) error {
		_, err := admin.NewClient(o.Config.AdminSocket).Health(ctx)
		return err
	})
}

// removeProxy undoes the install of the proxy, except for its binary, without failing a call or restarting the kubelet.
// The kubelet keeps dialling the symlink, which points to the runtime until the next boot.
func (o Options) removeProxy(ctx context.Context, r *record) error {
	if systemdRunning() && exists(systemd.Script) {
		if err := o.goDirect(ctx); err != nil {
			return err
		}
		if err := poll(ctx, o.Timeout, o.checkDrained); err != nil {
			return fmt.Errorf("the kubelet's new calls go straight to the runtime, but the proxy stays installed. "+
				"Run this again when its calls have ended; %w", err)
		}
	}
	o.NoRestart = true
	if _, err := o.takeOutOfService(ctx, r); err != nil {
		return err
	}
	if err := r.removeFiles(slices.DeleteFunc(slices.Clone(r.Own), func(path string) bool { return path == r.Binary })); err != nil {
		return err
	}
	absent := func(path string) bool { return !exists(path) }
	r.Own, r.Dirs = slices.DeleteFunc(r.Own, absent), slices.DeleteFunc(r.Dirs, absent)
	r.Edits, r.Node = nil, inObserveMode(r.Node)
	return r.save()
}

func (o Options) checkDrained(ctx context.Context) error {
	relays, err := control.DirFor(o.Config.AdminSocket).Relays(ctx)
	return errors.Join(err, checkIdle(relays), ctx.Err())
}

// checkIdle counts a relay that does not answer as busy.
func checkIdle(relays []control.State) error {
	for _, relay := range relays {
		if len(relay.Calls) > 0 {
			return fmt.Errorf("process %d is still finishing %s", relay.PID, strings.Join(relay.Calls, ", "))
		}
	}
	for _, relay := range relays {
		if relay.Role != control.Serving {
			return fmt.Errorf("process %d may still have calls", relay.PID)
		}
	}
	return nil
}

// Withdraw is Uninstall that fails no call, does not restart the kubelet, and keeps the history.
func Withdraw(ctx context.Context, o Options) error {
	r, unlock, err := lockInstalled()
	if err != nil {
		return err
	}
	defer unlock()
	if err := o.refuseManualRedirect(ctx, r); err != nil {
		return err
	}
	if err := o.removeProxy(ctx, r); err != nil {
		return err
	}
	return o.remove(ctx, r)
}

// backToObserver installs the observer again after a switch to the proxy was rolled back, which removes both.
func (o Options) backToObserver(ctx context.Context, h host, before systemd.Node, failure error) error {
	if failure == nil || exists(recordFile) {
		return failure
	}
	cfg := *o.Config
	cfg.Mode = config.Observe
	o.Config, o.Prefix = &cfg, filepath.Dir(filepath.Dir(before.Binary))
	return errors.Join(failure, o.installObserver(context.WithoutCancel(ctx), h, &record{path: recordFile}))
}

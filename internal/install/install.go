// Package install puts crilens on a node and takes it off again: it writes the units, and finds and redirects the kubelet.
package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

// Options are the command line of Install, Uninstall and the bypass.
type Options struct {
	// Config is the one that the service runs with, except that RuntimeEndpoint may come from a flag.
	Config *config.Config
	Out    io.Writer
	// Timeout is how long the kubelet has to come through the relay, or to leave it.
	Timeout time.Duration

	DryRun, NoRestart bool
	// ServiceOnly leaves the kubelet's configuration alone.
	ServiceOnly bool
	// Prefix is the directory whose bin gets the binary. Empty keeps an earlier choice, or means /usr/local.
	Prefix string
}

func (o Options) say(format string, args ...any) { fmt.Fprintf(o.Out, format+"\n", args...) }

// Install does whatever is left to do for the kubelet to come through this binary, with the config that is on disk.
// If a kubelet that it redirected does not come through, it undoes the whole install. In observe mode it installs only
// the service.
func Install(ctx context.Context, o Options) error {
	h := readHost()
	if err := h.checkService(); err != nil {
		return err
	}
	if !o.DryRun {
		unlock, err := lock()
		if err != nil {
			return err
		}
		defer unlock()
	}
	r, err := readRecord(recordFile)
	switch before := r.Node; {
	case err != nil && !errors.Is(err, ErrNotInstalled):
		return err
	case o.Config.Mode == config.Observe:
		return o.installObserver(ctx, h, r)
	case before.Observe:
		return o.backToObserver(ctx, h, before, o.installProxy(ctx, h, r, true))
	}
	return o.installProxy(ctx, h, r, err != nil)
}

// installProxy installs or upgrades the proxy. fresh means that it is not installed yet.
func (o Options) installProxy(ctx context.Context, h host, r *record, fresh bool) error {
	// A kubelet that an earlier install has redirected needs no check.
	if !o.ServiceOnly && r.KubeletUnit == "" {
		if err := h.checkRedirect(); err != nil {
			return err
		}
	}
	p, err := makePlan(o, h, r)
	if err != nil {
		return err
	}
	restart := !o.NoRestart && !o.ServiceOnly && !exists(systemd.BypassFile)
	if _, err := kubelet.Find(); restart && (!systemdRunning() || err != nil && fresh) {
		return errors.New("no kubelet is running under systemd, so its calls cannot be checked; use --no-restart to install all the same")
	}
	if !fresh && systemdRunning() {
		if err := o.checkEndpoints(ctx, r.Node, p.node); err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
	}
	p.print(o.Out)
	o.say("start    %s, or reload it", systemd.Service)
	if restart {
		o.say("restart  %s, unless its calls come through crilens already", kubeletUnit)
		o.say("         up to Kubernetes 1.34, each pod with a readiness probe is then unready for a moment")
	}
	if o.say(""); o.DryRun {
		o.say("This was a dry run; nothing was changed.")
		return nil
	}

	if err := o.installService(ctx, r, p); err != nil {
		if fresh {
			return o.rollBack(ctx, r, err)
		}
		return err
	}
	// A failed upgrade must not take away an install that worked.
	giveUp := func(err error) error {
		if fresh || len(p.kubelet) > 0 {
			return o.rollBack(ctx, r, err)
		}
		return errors.Join(fmt.Errorf("crilens stays installed, but the kubelet is sent straight to the runtime: %w", err), o.goDirect(ctx))
	}
	if err := redirectKubelet(ctx, r, p); err != nil {
		return giveUp(err)
	}
	if !restart {
		o.printNextSteps(p)
		return nil
	}
	connected := false
	if len(p.kubelet) == 0 {
		if connected, err = o.connected(ctx); err != nil {
			return fmt.Errorf("cannot tell whether the kubelet comes through crilens: %w", err)
		}
	}
	if !connected {
		if err := o.restartKubelet(ctx); err != nil {
			return giveUp(err)
		}
	}
	o.say(`The kubelet's calls come through crilens. Try "crilens status".`)
	return nil
}

// checkEndpoints refuses to move a working node to a socket that does not serve. Failing open would not help:
// the symlink would point to the same socket.
func (o Options) checkEndpoints(ctx context.Context, before, after systemd.Node) error {
	if after.Runtime != before.Runtime {
		ctx, cancel := context.WithTimeout(ctx, answerLimit)
		defer cancel()
		if _, _, err := cri.Version(ctx, after.Runtime); err != nil {
			return fmt.Errorf("no runtime answers on the new endpoint %s: %w", after.Runtime, err)
		}
	}
	if image := cmp.Or(o.Config.ImageEndpoint, after.Image); image != "" && image != before.Image {
		if err := cri.Reachable(image); err != nil {
			return fmt.Errorf("nothing serves the image endpoint: %w", err)
		}
	}
	return nil
}

func (o Options) printNextSteps(p *plan) {
	switch {
	case o.ServiceOnly && !systemdRunning():
		o.say("The service is installed, but not started, as systemd is not running. Once it is, the kubelet's endpoint should be unix://%s", p.node.Link)
	case o.ServiceOnly:
		o.say("The service is installed. The kubelet was left alone; its endpoint should be unix://%s", p.node.Link)
	case exists(systemd.BypassFile):
		o.say(`Installed. The kubelet goes straight to the runtime until "crilens bypass off".`)
	default:
		o.say("Installed. The kubelet comes through crilens from its next start.")
	}
}

// installService comes before any change to the kubelet, so that the link exists by the time anything names it.
func (o Options) installService(ctx context.Context, r *record, p *plan) error {
	// A reload looks for a new binary only where the old one was, and keeps the endpoints that were detected.
	moved := r.Binary != p.node.Binary || r.Runtime != p.node.Runtime || r.Image != p.node.Image
	if r.Observe && systemdRunning() {
		if err := o.stopService(ctx); err != nil {
			return err
		}
	}
	r.addOwn(systemd.BypassFile)
	r.addOwn(systemd.TracingFile)
	if err := r.write(ctx, p); err != nil || !systemdRunning() {
		return err
	}
	switch active := UnitState(ctx, systemd.Service) == "active"; {
	case active && moved:
		if err := errors.Join(run(ctx, "/bin/sh", systemd.Script, "direct"), systemctl(ctx, "restart", systemd.Service)); err != nil {
			return err
		}
	case active:
		if _, err := control.DirFor(o.Config.AdminSocket).Do(ctx, control.Request{Op: control.Reload}); err != nil {
			return fmt.Errorf("the running crilens carries on as it was: %w", err)
		}
	case stillBooting(ctx):
		return systemctl(ctx, "start", "--no-block", systemd.Service)
	}
	return startService(ctx)
}

func redirectKubelet(ctx context.Context, r *record, p *plan) error {
	if p.node.KubeletUnit == "" {
		return nil
	}
	if len(p.kubelet) > 0 {
		if err := r.apply(p.kubelet); err != nil {
			return err
		}
		l, err := currentLayout()
		if err != nil {
			return err
		}
		if l.RuntimeEndpoint != r.Link || !slices.Contains([]string{r.Link, systemd.ImageLink}, l.ImageEndpoint) {
			return fmt.Errorf("after the change the kubelet would dial %s, and %s for images", l.RuntimeEndpoint, l.ImageEndpoint)
		}
	}
	if !systemdRunning() {
		return nil
	}
	return systemctl(ctx, "daemon-reload")
}

func (o Options) rollBack(ctx context.Context, r *record, cause error) error {
	o.say("That failed (%v). Rolling back.", cause)
	if err := o.remove(context.WithoutCancel(ctx), r); err != nil {
		return fmt.Errorf(`%w; the rollback failed too, and "crilens uninstall" tries it again: %w`, cause, err)
	}
	if systemdRunning() {
		cause = errors.Join(cause, Retire(context.WithoutCancel(ctx), o.Config))
	}
	return fmt.Errorf("the install was rolled back: %w", cause)
}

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
	if systemdRunning() {
		o.say(`crilens observes this node, and the kubelet goes straight to the runtime. Try "crilens status".`)
	} else {
		o.say("The service is installed, but not started, as systemd is not running.")
	}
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

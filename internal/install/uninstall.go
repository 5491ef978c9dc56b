package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/systemd"
)

// Uninstall undoes what Install did, however far that got, and deletes the history. The conditions come last, so that a
// node can be rid of crilens while the API server is away.
func Uninstall(ctx context.Context, o Options) error {
	r, unlock, err := lockInstalled()
	if errors.Is(err, ErrNotInstalled) {
		o.say("crilens is not installed on this node.")
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	if err := o.refuseManualRedirect(ctx, r); err != nil {
		return err
	}
	if o.DryRun {
		for _, e := range r.Edits {
			o.say("restore  %s", e.Path)
		}
		for _, path := range r.Own {
			if exists(path) {
				o.say("remove   %s", path)
			}
		}
		o.say("remove   any history in %s", history.Dir())
		if len(r.Edits) > 0 && !o.NoRestart {
			o.say("restart  %s", kubeletUnit)
		}
		o.say("\nThis was a dry run; nothing was changed.")
		return nil
	}
	if err := o.remove(ctx, r); err != nil {
		return err
	}
	// Only a warning, so that a node can be rid of crilens while its disk is in trouble.
	if err := history.Remove(ctx, history.Dir()); err != nil {
		o.say("warning: the history stays in %s: %v", history.Dir(), err)
	}
	o.say("crilens is uninstalled, and the kubelet goes straight to the runtime.")
	if !systemdRunning() {
		return nil // an image has no Node
	}
	return Retire(ctx, o.Config)
}

// refuseManualRedirect fails if someone else pointed the kubelet at crilens. It asks the running kubelet, as checkUnused
// cannot see flags that a wrapper script sets.
func (o Options) refuseManualRedirect(ctx context.Context, r *record) error {
	if k, err := kubelet.Find(); !r.Observe && len(r.Edits) == 0 && (err == nil && IsOwn(k.RuntimeEndpoint) || o.CheckKubelet(ctx) == nil) {
		return errors.New("the kubelet dials crilens, and crilens did not set that up; change it back and restart the kubelet first")
	}
	return nil
}

// remove undoes the install but keeps the history, for a rollback or a switch of mode.
func (o Options) remove(ctx context.Context, r *record) error {
	keepLink, err := o.takeOutOfService(ctx, r)
	if err != nil {
		return err
	}
	if err := r.erase(); err != nil || !systemdRunning() {
		return err
	}
	if !keepLink {
		if err := os.RemoveAll(systemd.RunDir); err != nil {
			return err
		}
	}
	return systemctl(ctx, "daemon-reload")
}

// takeOutOfService takes the kubelet off the link before it stops what keeps the link in place. A kubelet that was not
// restarted goes on dialling the link, which then has to stay until the next boot.
func (o Options) takeOutOfService(ctx context.Context, r *record) (keepLink bool, err error) {
	redirected := len(r.Edits) > 0
	if redirected {
		restored, err := r.revert(kubeletFiles())
		for _, path := range restored {
			o.say("restored %s", path)
		}
		if err != nil {
			return false, err
		}
	}
	if err := checkUnused(); err != nil {
		return false, err
	}
	keepLink = exists(systemd.Link) || exists(systemd.CRIOLink)
	if systemdRunning() {
		if err := systemctl(ctx, "daemon-reload"); err != nil {
			return false, err
		}
		if redirected && !o.NoRestart {
			if err := o.restartDirect(ctx); err != nil {
				return false, err
			}
			keepLink = false
		}
		if err := o.stopService(ctx); err != nil {
			return false, err
		}
	}
	if exists(filepath.Join(r.UnitDir, systemd.Service)) {
		if err := systemctl(ctx, "disable", "--no-reload", systemd.Service); err != nil {
			return false, err
		}
	}
	return keepLink, nil
}

// kubeletFiles lists the files that may name the link.
func kubeletFiles() []string {
	files, _ := filepath.Glob("/etc/rancher/*/config.yaml")
	dropIns, _ := filepath.Glob("/etc/rancher/*/config.yaml.d/*")
	if l, err := currentLayout(); err == nil {
		files = append(files, l.files()...)
	} else if s, err := kubelet.ReadService(kubelet.UnitDirs, kubeletUnit); err == nil {
		files = append(append(files, s.Files...), s.EnvFiles...)
	}
	for _, d := range distributions {
		for _, unit := range d.units {
			if s, err := kubelet.ReadService(kubelet.UnitDirs, unit); err == nil {
				files = slices.Concat(files, s.Files, s.EnvFiles)
			}
		}
	}
	return append(append(files, dropIns...), kubelet.KubeliteArgsFile)
}

// checkUnused fails if a kubelet file still names crilens's sockets, which an uninstall would leave dead.
func checkUnused() error {
	for _, path := range kubeletFiles() {
		for line := range strings.Lines(drafts{}.read(path)) {
			if strings.Contains(line, systemd.RunDir+"/") && !kubelet.IsComment(line) {
				return fmt.Errorf("%s sends the kubelet to %s, and crilens did not put that there; "+
					"change it back and restart the kubelet first", path, systemd.RunDir)
			}
		}
	}
	return nil
}

func (o Options) restartDirect(ctx context.Context) error {
	if UnitState(ctx, kubeletUnit) == "inactive" {
		return nil
	}
	o.say("Restarting the kubelet; running pods keep running.")
	_ = systemctl(ctx, "reset-failed", kubeletUnit)
	if err := systemctl(ctx, "restart", kubeletUnit); err != nil {
		return err
	}
	if k, err := kubelet.Find(); err == nil && IsOwn(k.RuntimeEndpoint) {
		return fmt.Errorf("the kubelet still dials %s, so the service was left running", k.RuntimeEndpoint)
	}
	return nil
}

func (o Options) stopService(ctx context.Context) error {
	for _, unit := range []string{systemd.Service, systemd.Socket, systemd.FailOpen} {
		if UnitState(ctx, unit) != "inactive" {
			if err := systemctl(ctx, "stop", unit); err != nil {
				return err
			}
			_ = systemctl(ctx, "reset-failed", unit)
		}
	}
	return nil
}

// Retire takes crilens's conditions off the Node and its pods. If no kubelet runs, its unit names the credentials.
func Retire(ctx context.Context, cfg *config.Config) error {
	return observer.Retire(ctx, cfg, func() kubelet.Settings {
		if l, err := currentLayout(); err == nil {
			return l.Settings
		}
		return kubelet.Settings{}
	})
}

package agent

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/pod/checkpoint"
	"github.com/crilens/crilens/systemd"
)

// Install gives the node this binary, the configuration in text and the pod's OTEL_* variables, or on failure restores the old ones.
func Install(ctx context.Context, o install.Options, text []byte) error {
	// A node on which the install would refuse gets no configuration file either.
	trial := o
	trial.DryRun, trial.Out = true, io.Discard
	if err := install.Install(ctx, trial); err != nil {
		return err
	}
	// This removes the directory only if it is empty, as after a first install that failed.
	defer os.Remove(filepath.Dir(config.DefaultFile))
	otel := strings.Join(slices.DeleteFunc(os.Environ(), func(v string) bool { return !strings.HasPrefix(v, "OTEL_") }), "\x00")
	return restoreOnFailure([]string{config.DefaultFile, systemd.TracingFile, install.BinaryIn(o.Prefix)}, func() error {
		if err := errors.Join(writeConfig(config.DefaultFile, text), install.ReplaceFile(systemd.TracingFile, []byte(otel), 0o600, -1, -1)); err != nil {
			return err
		}
		return install.Install(ctx, o)
	})
}

// Uninstall takes off the node all that the chart has left there, in either mode.
func Uninstall(ctx context.Context, o install.Options, mode config.Mode) error {
	remove := install.Uninstall
	if mode == config.Observe {
		remove = RemoveProxy // it runs on all nodes, also on those where the install is not the chart's
	}
	if err := remove(ctx, o); err != nil {
		return err
	}
	// An observer in the pod leaves its history, its checkpoint and perhaps its conditions, with no install.
	return errors.Join(removeConfig(config.DefaultFile), history.Remove(ctx, history.Dir()), os.RemoveAll(checkpoint.OfChart), install.Retire(ctx, o.Config))
}

// RemoveProxy uninstalls the proxy that the chart installed, so that the pod can observe in its place. It refuses a node
// that was installed by hand: two observers would overwrite each other's conditions.
func RemoveProxy(ctx context.Context, o install.Options) error {
	if _, err := install.Installed(); errors.Is(err, install.ErrNotInstalled) {
		return nil
	}
	if !writtenByChart(config.DefaultFile) {
		return errors.New(`crilens is installed on this node already; run "crilens uninstall" there, or leave it out of the nodeSelector`)
	}
	if err := install.Withdraw(ctx, o); err != nil {
		return err
	}
	return removeConfig(config.DefaultFile)
}

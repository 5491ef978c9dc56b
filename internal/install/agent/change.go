package agent

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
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

// banner marks a configuration file that the chart wrote, and so may remove.
const banner = "# Written from the values of the crilens Helm chart. An edit here lasts until its pod next starts.\n"

// writeConfig replaces the configuration file atomically. A symlink there is replaced, so that restoreOnFailure can
// restore it.
func writeConfig(path string, text []byte) error {
	return install.ReplaceFile(path, []byte(banner+string(bytes.TrimRight(text, "\n"))+"\n"), 0o644, -1, -1)
}

// removeConfig removes the file if writeConfig wrote it, and then its directory if that is empty.
func removeConfig(path string) (err error) {
	if writtenByChart(path) {
		err = os.Remove(path)
	}
	_ = os.Remove(filepath.Dir(path))
	return err
}

func writtenByChart(path string) bool {
	text, _ := os.ReadFile(path) // a file that cannot be read is left alone
	return bytes.HasPrefix(text, []byte(banner))
}

// restoreOnFailure calls change, which replaces files by renaming, and puts these back as they were if it fails. A failed
// upgrade thus leaves nothing on disk for the service's next start to trip over. A file that change removed stays so.
func restoreOnFailure(paths []string, change func() error) error {
	for _, path := range paths {
		// A hard link keeps the inode, by which the running relay recognises its own binary.
		previous := backupOf(path)
		_ = os.Remove(previous)
		if err := os.Link(path, previous); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		defer os.Remove(previous)
	}
	failure := change()
	if failure == nil {
		return nil
	}
	for _, path := range paths {
		if _, err := os.Lstat(path); err != nil {
			continue
		}
		err := os.Rename(backupOf(path), path)
		if errors.Is(err, fs.ErrNotExist) {
			err = os.Remove(path)
		}
		failure = errors.Join(failure, err)
	}
	return failure
}

func backupOf(path string) string {
	return filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".previous")
}

package install

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const lockedDir = "/etc/systemd"

// lock keeps two of these commands from running at once. It ends with the process, and leaves no file.
func lock() (unlock func(), err error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("this changes the node's services; run it as root")
	}
	dir, err := os.Open(lockedDir)
	if err != nil {
		return nil, fmt.Errorf(`this needs systemd (%w); elsewhere, have your init system start "crilens run"`, err)
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("another crilens install, uninstall or bypass is running: %w", err)
	}
	return func() { _ = dir.Close() }, nil
}

// InProgress reports whether an install, uninstall or bypass is running. Asking holds the lock for an instant, so it
// is not for polling a node where nothing is amiss.
func InProgress() bool {
	dir, err := os.Open(lockedDir)
	if err != nil {
		return false
	}
	defer dir.Close()
	return errors.Is(unix.Flock(int(dir.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// lockInstalled takes the lock and reads the record of the install.
func lockInstalled() (r *record, unlock func(), err error) {
	if !exists(recordFile) {
		return nil, nil, ErrNotInstalled
	}
	if unlock, err = lock(); err != nil {
		return nil, nil, err
	}
	if r, err = readRecord(recordFile); err != nil {
		unlock()
	}
	return r, unlock, err
}

// lockProxy is lockInstalled for what only a proxy can do.
func lockProxy() (r *record, unlock func(), err error) {
	if r, unlock, err = lockInstalled(); err == nil && r.Observe {
		unlock()
		err = errors.New("crilens is installed in observe mode, so the kubelet goes straight to the runtime already")
	}
	return r, unlock, err
}

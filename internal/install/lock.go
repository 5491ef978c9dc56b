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

package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
)

// nearestExisting returns dir, or else the closest directory above it that exists.
func nearestExisting(dir string) string {
	for !exists(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

func writable(dir string) bool {
	// A dry run without root should still show root's plan.
	err := unix.Access(nearestExisting(dir), unix.W_OK)
	return err == nil || errors.Is(err, unix.EACCES)
}

func executable(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(nearestExisting(dir), &fs) != nil || fs.Flags&unix.ST_NOEXEC == 0
}

// refusePrefix refuses a place for the binary, and names one that would do.
func refusePrefix(reason string) error {
	advice := "name a directory that is writable and not noexec with --prefix, or the chart's value prefix"
	for _, prefix := range []string{"/home/kubernetes", "/opt"} { // the first is GKE's
		if dir := filepath.Dir(BinaryIn(prefix)); exists(prefix) && writable(dir) && executable(dir) {
			advice = fmt.Sprintf("use --prefix %s, or the chart's value prefix=%[1]s", prefix)
			break
		}
	}
	return fmt.Errorf("%s, so nothing was changed; %s", reason, advice)
}

// mountedEarly reports whether /usr/local is there when systemd loads its units. It is not where it is a mount of its
// own, as on SUSE, or a link into /var, as under ostree.
func mountedEarly() bool {
	if _, err := os.Readlink(DefaultPrefix); err == nil {
		return false
	}
	// The chart's pod has a mount table of its own.
	return proc.Node.Mounts(1).Holding(DefaultPrefix).Point != DefaultPrefix
}

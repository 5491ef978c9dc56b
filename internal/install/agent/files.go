package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/crilens/crilens/internal/install"
)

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

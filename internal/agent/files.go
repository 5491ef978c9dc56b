package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// banner marks a configuration file as the chart's, and so as the chart's to remove.
const banner = "# Written from the values of the crilens Helm chart. An edit here lasts until its pod next starts.\n"

// writeConfig replaces the configuration file in one step.
func writeConfig(path string, text []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	scratch := beside(path, "new")
	f, err := os.OpenFile(scratch, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	defer os.Remove(scratch)
	_, err = f.WriteString(banner + string(bytes.TrimRight(text, "\n")) + "\n")
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(scratch, path)
}

// removeConfig removes the file if writeConfig wrote it, and then its folder if that is empty.
func removeConfig(path string) error {
	text, err := os.ReadFile(path)
	if err == nil && bytes.HasPrefix(text, []byte(banner)) {
		err = os.Remove(path)
	}
	_ = os.Remove(filepath.Dir(path))
	return ignoreAbsent(err)
}

// undoable calls change, which replaces files by renaming, and puts these back as they were if it fails. A failed
// upgrade thus leaves nothing on disk for the service's next start to trip over. A file that change removed stays so.
func undoable(paths []string, change func() error) error {
	for _, path := range paths {
		// A link keeps the inode, by which the running relay recognises its own binary.
		previous := beside(path, "previous")
		_ = os.Remove(previous)
		if err := ignoreAbsent(os.Link(path, previous)); err != nil {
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
		err := os.Rename(beside(path, "previous"), path)
		if errors.Is(err, fs.ErrNotExist) {
			err = os.Remove(path)
		}
		failure = errors.Join(failure, err)
	}
	return failure
}

func beside(path, suffix string) string {
	return filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+"."+suffix)
}

func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

package socket

import (
	"os"
	"path/filepath"
)

// SameFile reports whether both paths lead to one existing file.
func SameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// Canonical resolves the links among the directories of path, such as /var/run, as far as they exist.
func Canonical(path string) string {
	dir, name := filepath.Split(filepath.Clean(path))
	if dir == "" || name == "" {
		return path
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		return filepath.Join(resolved, name)
	}
	return filepath.Join(Canonical(dir), name)
}

package history

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/try"
)

const (
	// currentFile takes the new records. Rotation puts the time between its stem and its extension.
	currentFile = stem + extension
	stem        = "history"
	extension   = ".jsonl"
	// parts is the number of files in a full history. The oldest is removed as a whole.
	parts = 8
)

// A file is one of the history's.
type file struct {
	path string
	size int64
}

// files lists the history's files, oldest first: a rotated one's name sorts by its time, and before currentFile.
func files(dir string) ([]file, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var found []file
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), stem) || !strings.HasSuffix(e.Name(), extension) {
			continue
		}
		if info, err := e.Info(); err == nil && info.Mode().IsRegular() {
			found = append(found, file{filepath.Join(dir, e.Name()), info.Size()})
		}
	}
	return found, err
}

// checkFormat returns ErrNewerFormat if a later release has begun any of the files.
func checkFormat(all []file) error {
	for _, f := range all {
		in, err := os.Open(f.path)
		if err != nil {
			return err
		}
		start, err := io.ReadAll(io.LimitReader(in, 32))
		if err = errors.Join(err, in.Close()); err != nil {
			return err
		}
		if v := versionOf(start); v > version {
			return fmt.Errorf("%s has version %d: %w", f.path, v, ErrNewerFormat)
		}
	}
	return nil
}

// store adds lines of at most maxSize/parts bytes in all to the history, and returns once they are on the disk.
// It keeps nothing open and assumes nothing of the files, because two observers write during a reload.
func store(dir string, maxSize int64, lines []byte) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	lockedDir, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer lockedDir.Close()
	if err := unix.Flock(int(lockedDir.Fd()), unix.LOCK_EX); err != nil {
		return &fs.PathError{Op: "lock", Path: dir, Err: err}
	}
	all, err := files(dir)
	if err != nil {
		return err
	}
	if err := checkFormat(all); err != nil {
		return err
	}
	if err := makeRoom(all, maxSize-int64(len(lines))); err != nil {
		return err
	}
	path := filepath.Join(dir, currentFile)
	size, err := cutTornLine(path)
	if err != nil {
		return err
	}
	if size+int64(len(lines)) > maxSize/parts {
		if err := os.Rename(path, rotatedPath(dir, time.Now())); err != nil {
			return err
		}
	}
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer out.Close()
	_, err = out.Write(lines)
	return cmp.Or(err, out.Sync(), lockedDir.Sync())
}

// rotatedPath is free, and sorts after those of earlier rotations, also within one millisecond.
func rotatedPath(dir string, now time.Time) string {
	for ; ; now = now.Add(time.Millisecond) {
		path := filepath.Join(dir, stem+now.UTC().Format("-2006-01-02T15-04-05.000")+"-size"+extension)
		if _, err := os.Lstat(path); err != nil {
			return path
		}
	}
}

// makeRoom removes the oldest files until the rest have at most limit bytes. It goes by bytes, and not by the number of
// files, so that a bound which has been lowered holds from the next write on.
func makeRoom(all []file, limit int64) error {
	for excess := sizeOf(all) - limit; excess > 0 && len(all) > 0; all = all[1:] {
		if err := os.Remove(all[0].path); err != nil {
			return err
		}
		excess -= all[0].size
	}
	return nil
}

func sizeOf(all []file) (size int64) {
	for _, f := range all {
		size += f.size
	}
	return size
}

// cutTornLine removes what an interrupted write left after the last whole line, and returns the size of the file. It
// makes the file if there is none.
func cutTornLine(path string) (int64, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	whole := size
	for block := make([]byte, 4<<10); whole > 0 && err == nil; {
		tail := block[:min(whole, int64(len(block)))]
		whole -= int64(len(tail))
		_, err = f.ReadAt(tail, whole)
		if i := bytes.LastIndexByte(tail, '\n'); i >= 0 {
			whole += int64(i) + 1
			break
		}
	}
	if err != nil || whole == size {
		return size, err
	}
	return whole, f.Truncate(whole)
}

// Check returns the size of the history in bytes, and why no record could be added to it now. It changes nothing.
func Check(ctx context.Context, dir string) (size int64, err error) {
	return within(ctx, dir, func(func()) (int64, error) {
		all, err := files(dir)
		if err == nil {
			err = checkFormat(all)
		}
		if err != nil {
			return 0, err
		}
		var disk unix.Statfs_t
		if err = unix.Statfs(dir, &disk); errors.Is(err, unix.ENOENT) {
			err = unix.Statfs(filepath.Dir(dir), &disk)
		}
		switch {
		case err != nil:
		case disk.Flags&unix.ST_RDONLY != 0:
			err = unix.EROFS
		case disk.Blocks > 0 && disk.Bfree == 0:
			err = unix.ENOSPC
		}
		if err != nil {
			return 0, fmt.Errorf("%s: %w", dir, err)
		}
		return sizeOf(all), nil
	})
}

// Remove deletes the history, of whatever format, and then the directory if nothing else is in it.
func Remove(ctx context.Context, dir string) error {
	_, err := within(ctx, dir, func(func()) (struct{}, error) {
		var failed error
		for _, dir := range []string{StartsDir(dir), dir} {
			all, err := files(dir)
			for _, f := range all {
				err = errors.Join(err, os.Remove(f.path))
			}
			failed = errors.Join(failed, err)
			_ = unix.Rmdir(dir) // it may hold other files, or be a mount point or a link
		}
		return struct{}{}, failed
	})
	return err
}

// stallLimit is how long a disk may give no answer. There is no limit on a whole read, which takes long on a node that is
// short of CPU.
const stallLimit = 10 * time.Second

// within gives up on read when ctx ends, or when it has not called advanced for stallLimit.
func within[T any](ctx context.Context, dir string, read func(advanced func()) (T, error)) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stalled := time.AfterFunc(stallLimit, cancel)
	defer stalled.Stop()
	value, ended, err := try.Within(ctx, func() (T, error) { return read(func() { stalled.Reset(stallLimit) }) })
	if !ended {
		err = fmt.Errorf("%s did not answer in time; its disk may hang", dir)
	}
	return value, err
}

package install

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/systemd"
)

const recordFile = "/etc/crilens/install.json"

// ErrNotInstalled means that no install has been begun on this node.
var ErrNotInstalled = errors.New(`crilens is not installed on this node; "crilens install" does that`)

// record is the journal of an install. Each change enters it before it is made, so that an install or an uninstall
// that was killed can be run again, or undone.
type record struct {
	systemd.Node
	// Own are the files that are crilens's alone, and Dirs the directories that were made for any file.
	Own  []string `json:"own"`
	Dirs []string `json:"dirs,omitempty"`
	// Edits are the changes to the kubelet's configuration.
	Edits []edit `json:"edits,omitempty"`

	path string
}

type edit struct {
	Path    string `json:"path"`
	Created bool   `json:"created,omitempty"`
	Before  []byte `json:"before,omitempty"`
	After   []byte `json:"after"`
}

// Installed describes the install on this node, or returns ErrNotInstalled.
func Installed() (systemd.Node, error) {
	r, err := readRecord(recordFile)
	return r.Node, err
}

// readRecord returns an empty record along with any error.
func readRecord(path string) (*record, error) {
	r := &record{path: path}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return r, ErrNotInstalled
	}
	if err == nil {
		err = json.Unmarshal(data, r)
	}
	if err != nil {
		return &record{path: path}, fmt.Errorf("the record of the install, %s, cannot be read: %w", path, err)
	}
	return r, nil
}

func (r *record) save() error {
	r.addDirs(r.path)
	data, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	// The kubelet's files are in it, and may hold secrets.
	return writeFile(r.path, data, 0o600)
}

func (r *record) addDirs(path string) {
	for dir := filepath.Dir(path); !exists(dir) && !slices.Contains(r.Dirs, dir); dir = filepath.Dir(dir) {
		r.Dirs = append(r.Dirs, dir)
	}
}

func (r *record) addOwn(path string) {
	r.addDirs(path)
	if !slices.Contains(r.Own, path) {
		r.Own = append(r.Own, path)
	}
}

// write journals crilens's own files, writes them, and enables the service. Under a running systemd that reloads the units too.
func (r *record) write(ctx context.Context, p *plan) error {
	r.Node = p.node
	if p.binary != nil && !exists(p.node.Binary) {
		r.addOwn(p.node.Binary)
	}
	for _, f := range p.own {
		r.addOwn(f.Path)
	}
	if err := r.save(); err != nil {
		return err
	}
	if p.binary != nil {
		if err := writeFile(p.node.Binary, p.binary, 0o755); err != nil {
			return err
		}
	}
	for _, f := range p.stale {
		if err := writeFile(f.Path, f.Data, 0o644); err != nil {
			return err
		}
	}
	return systemctl(ctx, "enable", systemd.Service)
}

// apply journals the drafts and then writes them.
func (r *record) apply(d drafts) error {
	for path, text := range d {
		before, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		e := edit{Path: path, Created: err != nil, Before: before, After: []byte(text)}
		if i := slices.IndexFunc(r.Edits, func(e edit) bool { return e.Path == path }); i >= 0 {
			if earlier := r.Edits[i]; string(earlier.After) == string(before) {
				e.Created, e.Before = earlier.Created, earlier.Before
			}
			r.Edits = slices.Delete(r.Edits, i, i+1)
		}
		r.addDirs(path)
		r.Edits = append(r.Edits, e)
	}
	if err := r.save(); err != nil {
		return err
	}
	for path, text := range d {
		if err := writeFile(path, []byte(text), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// revert puts back the kubelet's files, and returns their paths. A file that has changed since the install, or a file in
// others into which kubeadm has copied the link, keeps its changes: only the link is replaced by the runtime's socket.
func (r *record) revert(others []string) (changed []string, err error) {
	for _, e := range r.Edits {
		others = append(others, e.Path)
		if now, err := os.ReadFile(e.Path); err != nil || string(now) != string(e.After) {
			continue
		}
		if e.Created {
			err = os.Remove(e.Path)
		} else {
			err = writeFile(e.Path, e.Before, 0o644)
		}
		if err != nil {
			return changed, err
		}
		changed = append(changed, e.Path)
	}
	pairs := []string{r.Link, r.Runtime}
	if r.Image != "" {
		pairs = append(pairs, systemd.ImageLink, r.Image)
	}
	for _, path := range others {
		now := drafts{}.read(path)
		if text := strings.NewReplacer(pairs...).Replace(now); text != now {
			if err := writeFile(path, []byte(text), 0o644); err != nil {
				return changed, err
			}
			changed = append(changed, path)
		}
	}
	return changed, nil
}

// erase removes crilens's own files, the record last.
func (r *record) erase() error { return r.removeFiles(append(slices.Clone(r.Own), r.path)) }

// removeFiles also removes the directories that the install made, if they are empty by then.
func (r *record) removeFiles(paths []string) error {
	for _, path := range paths {
		_ = os.Remove(tempPath(path))
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for _, dir := range slices.Backward(slices.Sorted(slices.Values(r.Dirs))) {
		_ = os.Remove(dir)
	}
	return nil
}

// writeFile is ReplaceFile, except that an existing file keeps its mode, its owner and any symlink that points to it.
func writeFile(path string, data []byte, mode fs.FileMode) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	var old unix.Stat_t
	if unix.Stat(path, &old) != nil {
		return ReplaceFile(path, data, mode, -1, -1)
	}
	return ReplaceFile(path, data, fs.FileMode(old.Mode).Perm()|mode&0o111, int(old.Uid), int(old.Gid))
}

// ReplaceFile writes a file atomically and durably, and makes its directory. A uid and gid of -1 mean the caller's.
func ReplaceFile(path string, data []byte, mode fs.FileMode, uid, gid int) (err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.OpenFile(tempPath(path), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	if uid >= 0 {
		err = f.Chown(uid, gid)
	}
	_, writeErr := f.Write(data)
	if err = errors.Join(err, writeErr, f.Chmod(mode), f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Rename(f.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// tempPath is fixed, so that a killed run's leftover is reused. Neither systemd nor the kubelet reads such a name.
func tempPath(path string) string {
	return filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".crilens-new")
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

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

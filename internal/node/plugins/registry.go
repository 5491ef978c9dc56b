package plugins

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	maxSockets, maxInfo = 64, 16 << 10
	// answerLimit is how long a driver gets to say its name, and askAgain when one that did not is asked again.
	answerLimit, askAgain = time.Second, 30 * time.Second
)

var kinds = map[string]evidence.PluginKind{registration.CSIPlugin: evidence.CSIDriver, registration.DRAPlugin: evidence.DRADriver}

// registry reads the kubelet's plugins_registry. It remembers what each socket said, so that a driver is asked once.
type registry struct {
	entries map[string]*entry // by path
}

// entry is one socket in the registry.
type entry struct {
	registrar, driver listener
	info              *registration.PluginInfo // nil until it has answered
	asked             time.Time
}

// listener is the process behind a socket.
type listener struct {
	file    fs.FileInfo
	process proc.Stat
	dead    bool
}

// list returns the drivers, and the registry's directory if they are all that it has. root leads to the kubelet's view of
// the files.
func (r *registry) list(view *proc.View, root, kubeletDir string) (plugins []evidence.Plugin, dir string) {
	dir = filepath.Join(kubeletDir, "plugins_registry")
	var paths []string
	complete := filepath.WalkDir(root+dir, func(path string, file fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case len(paths) == maxSockets:
			return errors.New("too many sockets")
		case file.Type() == fs.ModeSocket && !strings.HasPrefix(file.Name(), "."): // as the kubelet does
			paths = append(paths, strings.TrimPrefix(path, root))
		}
		return nil
	}) == nil

	earlier := r.entries
	r.entries = map[string]*entry{}
	found, accounted := make([][]evidence.Plugin, len(paths)), make([]bool, len(paths))
	var all sync.WaitGroup
	for i, path := range paths {
		e := cmp.Or(earlier[path], &entry{})
		r.entries[path] = e
		all.Go(func() { found[i], accounted[i] = e.read(view, root, kubeletDir, path) })
	}
	all.Wait()
	if !complete || slices.Contains(accounted, false) {
		dir = ""
	}
	return slices.Concat(found...), dir
}

// read returns the driver that registers through the socket at path. It reports false if any driver may be behind it.
func (e *entry) read(view *proc.View, root, kubeletDir, path string) (plugins []evidence.Plugin, accounted bool) {
	if e.registrar.refresh(view, root+path) {
		e.info, e.asked = nil, time.Time{}
	}
	if e.info.GetName() == "" && !e.registrar.dead && time.Since(e.asked) > askAgain {
		e.asked = time.Now()
		_ = atSocket(root+path, func(ctx context.Context, address string) (err error) { // it stays without a name
			conn := socket.GRPC(address, answerLimit, maxInfo)
			defer conn.Close()
			e.info, err = registration.NewRegistrationClient(conn).GetInfo(ctx, &registration.InfoRequest{})
			return err
		})
	}
	if e.info.GetName() != "" {
		if kind, isDriver := kinds[e.info.GetType()]; isDriver {
			plugins = append(plugins, e.driver.plugin(view, root, kind, e.info.GetName(), cmp.Or(socket.Path(e.info.GetEndpoint()), path)))
		}
		return plugins, true
	}

	// A socket that does not answer is taken by the names that the CSI registrar and the DRA library give theirs.
	name, conventional := strings.CutSuffix(filepath.Base(path), "-reg.sock")
	for file, kind := range map[string]evidence.PluginKind{"csi.sock": evidence.CSIDriver, "dra.sock": evidence.DRADriver} {
		endpoint := filepath.Join(kubeletDir, "plugins", name, file)
		if _, err := os.Lstat(root + endpoint); conventional && err == nil {
			return []evidence.Plugin{e.driver.plugin(view, root, kind, name, endpoint)}, true
		}
	}
	return nil, e.registrar.dead
}

func (l *listener) plugin(view *proc.View, root string, kind evidence.PluginKind, name, endpoint string) evidence.Plugin {
	if filepath.IsAbs(endpoint) {
		l.refresh(view, root+endpoint)
	}
	return evidence.Plugin{Kind: kind, Name: safetext.Name(name), Socket: safetext.Message(endpoint), PID: l.process.PID, Dead: l.dead}
}

// refresh finds who listens on a socket, and reports whether that is a new one. It connects only if the file or the
// process has changed: a process that is stopped accepts nothing, and its queue would fill up.
func (l *listener) refresh(view *proc.View, path string) (replaced bool) {
	file, err := os.Stat(path)
	if err != nil {
		*l = listener{dead: errors.Is(err, fs.ErrNotExist)}
		return false
	}
	replaced = l.file == nil || !os.SameFile(l.file, file) || !l.file.ModTime().Equal(file.ModTime())
	if now, runs := view.Stat(l.process.PID); !replaced && runs && now.Start == l.process.Start && !now.Dead() {
		return false
	}
	*l = listener{file: file}
	l.dead = errors.Is(atSocket(path, func(ctx context.Context, address string) error {
		pid, err := socket.Listener(ctx, address)
		l.process, _ = view.Stat(pid)
		return err
	}), unix.ECONNREFUSED)
	return replaced
}

// atSocket calls use with a short address for a socket, as the path through /proc may be too long for one.
func atSocket(path string, use func(ctx context.Context, address string) error) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	ctx, cancel := context.WithTimeout(context.Background(), answerLimit)
	defer cancel()
	return use(ctx, "/proc/self/fd/"+strconv.Itoa(fd))
}

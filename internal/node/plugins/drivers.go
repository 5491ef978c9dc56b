// Package plugins finds the programs that the kubelet and the runtime call on a pod's behalf. It has a collector for each
// kind. Those that read files can block, and are to be run in the background.
package plugins

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

func adding(plugins []evidence.Plugin) func(*evidence.Inspection) {
	return func(to *evidence.Inspection) { to.Node.Plugins = slices.Concat(to.Node.Plugins, plugins) }
}

// Drivers finds the CSI and DRA drivers that have registered with the kubelet, and the resource claims that the kubelet
// has recorded. Its only call is GetInfo, with which the kubelet too learns a driver's name.
type Drivers struct{ registry registry }

// Gather adds to Node.Plugins, and finds Node.Drivers and each step's Recorded.
func (co *Drivers) Gather(_ context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet := in.Node.Kubelet
	if kubelet.PID == 0 || kubelet.RootDir == "" || !slices.ContainsFunc(in.Steps, mayNeedDriver) {
		return nil, nil
	}
	root, seen := view.Path(kubelet.PID, "root"), evidence.Drivers{Checkpoint: filepath.Join(kubelet.RootDir, "dra_manager_state")}
	plugins, registry := co.registry.list(view, root, kubelet.RootDir)
	seen.Registry = registry
	claims, err := readCheckpoint(filepath.Join(root, seen.Checkpoint))
	return func(to *evidence.Inspection) {
		adding(plugins)(to)
		to.Node.Drivers = seen
		for i, s := range to.Steps {
			to.Steps[i].Recorded = claims[s.Pod.UID]
		}
	}, err
}

func mayNeedDriver(s evidence.Snapshot) bool {
	switch {
	case s.SkipCostlyCollectors || !s.MayWaitForVolumes():
		return false
	case s.API == nil:
		return s.Deleting
	}
	return len(evidence.ResourceClaims(s.API)) > 0 || slices.ContainsFunc(s.API.Spec.Volumes, func(v corev1.Volume) bool {
		return v.CSI != nil || v.PersistentVolumeClaim != nil || v.Ephemeral != nil
	})
}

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

const maxCheckpoint = 4 << 20

// readCheckpoint returns the resource claims in the kubelet's dra_manager_state, by pod UID.
func readCheckpoint(path string) (map[string][]evidence.DeviceClaim, error) {
	data, err := proc.ReadFile(path, maxCheckpoint)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var envelope struct{ Data string }
	var state struct {
		ClaimInfoStateList []struct {
			ClaimName   string
			PodUIDs     map[string]struct{}
			DriverState map[string]struct{ Devices []struct{} }
		}
	}
	if err := cmp.Or(json.Unmarshal(data, &envelope), json.Unmarshal([]byte(envelope.Data), &state)); err != nil {
		return nil, fmt.Errorf("the kubelet's record of resource claims: %w", err)
	}
	claims := map[string][]evidence.DeviceClaim{}
	for _, claim := range state.ClaimInfoStateList {
		for uid := range claim.PodUIDs {
			for driver, part := range claim.DriverState {
				claims[uid] = append(claims[uid], evidence.DeviceClaim{Name: claim.ClaimName, Driver: driver, Prepared: len(part.Devices) > 0})
			}
		}
	}
	for _, list := range claims {
		slices.SortFunc(list, func(a, b evidence.DeviceClaim) int {
			return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Driver, b.Driver))
		})
	}
	return claims, nil
}

package proc

import (
	"os"
	"slices"
	"sync"

	"github.com/prometheus/procfs"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A View is the node as one inspection sees it. What several collectors need is read when the first asks for it, and
// never again. The other methods are those of FS, which read anew: arguments and environments may hold secrets and are
// not kept, and samples must be fresh.
//
// It is safe for concurrent use. A read that blocks holds up only those who ask for the same thing, so callers run it
// through package try, as they would a read of FS.
type View struct {
	FS
	pids    func() []int
	peers   func() map[string]Peer
	stats   memo[int, Stat]
	links   memo[string, string]
	cgroups memo[int, Cgroups]
	mounts  memo[int, Mounts]
	fds     memo[int, []int]
	targets memo[[2]int, map[int]string] // by the PID and the number of descriptors
	locks   memo[string, Locks]
	// These go by the network namespace.
	ipSockets  memo[string, []IPSocket]
	unixTables memo[string, []*procfs.NetUNIXLine]
}

// View returns a view in which nothing has been read yet.
func (fs FS) View() *View {
	return &View{FS: fs, pids: sync.OnceValue(fs.PIDs), peers: sync.OnceValue(unixPeers)}
}

// PIDs is the inspection's one pass over /proc.
func (v *View) PIDs() []int { return slices.Clone(v.pids()) }

// Stat is FS.Stat, read once.
func (v *View) Stat(pid int) (Stat, bool) {
	stat := v.stats.get(pid, func() Stat {
		stat, _ := v.FS.Stat(pid)
		return stat
	})
	return stat, stat.PID != 0
}

// Ref names a process by the name that it has given itself.
func (v *View) Ref(pid int) evidence.ProcessRef {
	stat, _ := v.Stat(pid)
	return evidence.ProcessRef{PID: pid, Name: safetext.Name(stat.Comm)}
}

// Link is FS.Link, read once.
func (v *View) Link(pid int, name string) string {
	return v.links.get(v.Path(pid, name), func() string { return v.FS.Link(pid, name) })
}

// Cgroups is FS.Cgroups, read once.
func (v *View) Cgroups(pid int) Cgroups {
	return v.cgroups.get(pid, func() Cgroups { return v.FS.Cgroups(pid) })
}

// Mounts is FS.Mounts, read once. Callers must not change the table.
func (v *View) Mounts(pid int) Mounts {
	return v.mounts.get(pid, func() Mounts { return v.FS.Mounts(pid) })
}

// Hierarchies returns where the cgroup filesystems are mounted for the calling process.
func (v *View) Hierarchies() Hierarchies { return v.Mounts(os.Getpid()).Hierarchies() }

// Descriptors returns up to limit of a process's descriptors, the lowest first. Callers must not change the map.
func (v *View) Descriptors(pid, limit int) map[int]string {
	fds := v.fds.get(pid, func() []int { return numbered(v.Path(pid, "fd")) })
	fds = fds[:min(len(fds), limit)]
	return v.targets.get([2]int{pid, len(fds)}, func() map[int]string {
		targets := make(map[int]string, len(fds))
		for _, fd := range fds {
			if target := v.Descriptor(pid, fd); target != "" {
				targets[fd] = target
			}
		}
		return targets
	})
}

// memo runs one read for each key, and holds no lock meanwhile.
type memo[K comparable, V any] struct {
	mu    sync.Mutex
	reads map[K]func() V
}

func (m *memo[K, V]) get(key K, read func() V) V {
	m.mu.Lock()
	if m.reads == nil {
		m.reads = map[K]func() V{}
	}
	once := m.reads[key]
	if once == nil {
		once = sync.OnceValue(read)
		m.reads[key] = once
	}
	m.mu.Unlock()
	return once()
}

// Children returns the processes that one has started.
func (v *View) Children(parent int) (children []Stat) {
	for _, pid := range v.PIDs() {
		if stat, ok := v.Stat(pid); ok && stat.Parent == parent {
			children = append(children, stat)
		}
	}
	return children
}

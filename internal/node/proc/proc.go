// Package proc reads what /proc and the cgroup filesystems say about a process. FS keeps no state, and a View
// keeps what one inspection has read.
//
// Any of its reads can block in the kernel for as long as the process in question does, so callers run them where
// that does no harm. A process may also exit at any moment: most functions then return what they have, with no error.
package proc

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	maxFile = 1 << 20 // of a process's own files, nothing past this is of use

	tick = 10 * time.Millisecond // USER_HZ is 100 on every architecture

	flagExiting      = 0x4
	flagKernelThread = 0x200000
)

// FS is a mounted proc filesystem.
type FS struct {
	root string
	lib  procfs.FS
}

// Node is the one at /proc. Where that is missing, every read finds nothing.
var Node, _ = Open("/proc")

// Open returns the proc filesystem at root.
func Open(root string) (FS, error) {
	lib, err := procfs.NewFS(root)
	return FS{root: root, lib: lib}, err
}

// Stat is the one line per process that is cheap enough to read for all of them.
type Stat struct {
	PID, Parent int
	Comm        string
	State       byte // of the first thread
	Threads     int
	// Start is how long after boot the process began. With PID, it tells a process from a later one.
	Start time.Duration
	// Image changes when the process executes another program, and is zero once it has given up its memory.
	Image           uint64
	Exiting, Kernel bool
	MajorFaults     int64
}

// Dead reports whether nothing is left of the process but its exit status.
func (s Stat) Dead() bool { return s.State == 'Z' && s.Threads <= 1 }

// PIDs lists all processes.
func (fs FS) PIDs() []int { return numbered(fs.root) }

// Stat reads one process's line. An inspection reads that of every process, so it does without procfs, which scans all
// fields by reflection.
func (fs FS) Stat(pid int) (Stat, bool) {
	// The numbers that proc_pid_stat(5) gives the fields.
	const state, parent, flags, majorFaults, threads, start, stack = 3, 4, 9, 12, 20, 22, 28
	line := read(fs.Path(pid, "stat"))
	opens, closes := strings.IndexByte(line, '('), strings.LastIndexByte(line, ')') // the name may have any character
	fields := strings.Fields(line[closes+1:])
	if opens < 0 || closes < opens || len(fields) <= stack-state {
		return Stat{}, false
	}
	number := func(field int) uint64 {
		n, _ := strconv.ParseUint(fields[field-state], 10, 64)
		return n
	}
	return Stat{
		PID: pid, Parent: int(number(parent)), Comm: strings.Clone(line[opens+1 : closes]), State: fields[0][0],
		Threads: int(number(threads)), Start: time.Duration(number(start)) * tick, Image: number(stack),
		Exiting: number(flags)&flagExiting != 0, Kernel: number(flags)&flagKernelThread != 0, MajorFaults: int64(number(majorFaults)),
	}, true
}

// BootTime is the moment from which Stat.Start counts.
func BootTime() time.Time {
	var up unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // It fails only for an unknown clock.
	return time.Now().Add(-time.Duration(up.Nano()))
}

// deleted ends the target of a link to a file that has no name any more.
const deleted = " (deleted)"

// Link returns where one of a process's links leads, such as "exe", "cwd" or "ns/mnt", without visiting the place.
func (fs FS) Link(pid int, name string) string {
	target, _ := os.Readlink(fs.Path(pid, name))
	return strings.TrimSuffix(target, deleted)
}

// Args returns a process's arguments. They may hold secrets: take what is needed and keep nothing else.
func (fs FS) Args(pid int) []string { return splitNUL(read(fs.Path(pid, "cmdline"))) }

// Environ returns a process's environment, with the same warning as Args.
func (fs FS) Environ(pid int) []string { return splitNUL(read(fs.Path(pid, "environ"))) }

// OpenFiles returns how many descriptors a process has, and how many it may have. Either is zero if it cannot be read.
func (fs FS) OpenFiles(pid int) (open, limit int64) {
	p, err := fs.lib.Proc(pid)
	if err != nil {
		return 0, 0
	}
	limits, _ := p.Limits()
	count, _ := p.FileDescriptorsLen()
	return int64(count), int64(limits.OpenFiles)
}

// Descriptor returns what one of a process's descriptors refers to: a path, or a name such as "pipe:[4021]".
func (fs FS) Descriptor(pid, fd int) string { return fs.Link(pid, "fd/"+strconv.Itoa(fd)) }

// Path returns the place of a process's file.
func (fs FS) Path(pid int, name string) string { return fs.root + "/" + strconv.Itoa(pid) + "/" + name }

// OwnPath is Path for the calling process.
func (fs FS) OwnPath(name string) string { return fs.root + "/self/" + name }

// NodePath is Path for a file that is no process's, such as "loadavg".
func (fs FS) NodePath(name string) string { return fs.root + "/" + name }

// SysPath returns the place of a file in the sysfs that is mounted beside the proc filesystem.
func (fs FS) SysPath(name string) string { return filepath.Join(fs.root, "../sys", name) }

// IOPressure returns the percentage of the last ten seconds in which some task, and in which every task, waited for a
// disk. Many kernels keep no such figures.
func (fs FS) IOPressure() (some, full float64, ok bool) {
	return parsePressure(read(fs.NodePath("pressure/io")))
}

// parsePressure also serves a cgroup's io.pressure, which procfs cannot be pointed at.
func parsePressure(text string) (some, full float64, ok bool) {
	var other string
	n, _ := fmt.Sscanf(text, "some avg10=%f %s %s %s\nfull avg10=%f", &some, &other, &other, &other, &full) // "full" may be missing
	if percentages := some >= 0 && some <= 100 && full >= 0 && full <= 100; n == 0 || !percentages {
		return 0, 0, false
	}
	return some, full, true
}

// read does without os.Open, which would add five system calls to each of the thousands of reads in an inspection.
func read(path string) string {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text strings.Builder
	var buffer [4096]byte
	for text.Len() < maxFile {
		n, err := unix.Read(fd, buffer[:min(len(buffer), maxFile-text.Len())])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if n <= 0 {
			break
		}
		text.Write(buffer[:n])
	}
	return text.String()
}

// numbered lists the entries of a directory whose names are numbers, in the kernel's order, which is ascending.
func numbered(dir string) []int {
	f, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer f.Close()
	names, _ := f.Readdirnames(-1)
	numbers := make([]int, 0, len(names))
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

func splitNUL(s string) []string {
	return strings.FieldsFunc(s, func(r rune) bool { return r == 0 })
}

// ReadFile is os.ReadFile for a file that may have any size.
func ReadFile(name string, limit int64) ([]byte, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, limit+1))
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("%s is larger than %d bytes", filepath.Base(name), limit)
	}
	return data, err
}

// Text is the content of a small file, such as a cgroup's, without the space around it; empty if it cannot be read.
func Text(file string) string { return strings.TrimSpace(read(file)) }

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
	mounts  memo[string, Mounts]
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
	// Processes with one mount namespace and one root see the same table, which on a full node is long.
	sight := cmp.Or(v.FS.Link(pid, "ns/mnt"), strconv.Itoa(pid)) + v.FS.Link(pid, "root")
	return v.mounts.get(sight, func() Mounts { return v.FS.Mounts(pid) })
}

// Hierarchies returns where the cgroup filesystems are mounted for the calling process.
func (v *View) Hierarchies() Hierarchies { return v.Mounts(os.Getpid()).Hierarchies() }

// Descriptors returns up to limit of a process's descriptors, the lowest first. Callers must not change the map.
func (v *View) Descriptors(pid, limit int) map[int]string {
	fds := v.fds.get(pid, func() []int { return numbered(v.Path(pid, "fd")) })
	fds = fds[:min(len(fds), limit)]
	return v.targets.get([2]int{pid, len(fds)}, func() map[int]string {
		targets := make(map[int]string, len(fds))
		// The runtime has thousands, so the directory is looked up only once.
		dir, err := unix.Open(v.Path(pid, "fd"), unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return targets
		}
		defer unix.Close(dir)
		var buffer [unix.PathMax]byte
		for _, fd := range fds {
			if n, err := unix.Readlinkat(dir, strconv.Itoa(fd), buffer[:]); err == nil {
				targets[fd] = strings.TrimSuffix(string(buffer[:n]), deleted)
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

package volumes

import (
	"context"
	"errors"
	"io"
	"path"
	"path/filepath"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// walk follows the kubelet's pass over one volume.
type walk struct {
	try.One[position]
	// asked is when an inspection last wanted it.
	asked time.Time
	// tree belongs to the outstanding read, if there is one.
	tree *tree
	// answered is set once the outstanding read has had an answer from the volume.
	answered atomic.Bool

	// proven stays set until the walk ends, so that a slow stretch does not make the cause come and go.
	proven bool
	last   position
	moved  time.Time
}

// walkable returns the pod's fsGroup, and the directories that the kubelet may be applying it to.
func walkable(pod *podDir, s evidence.Subject) (group int64, dirs []*volumeDir) {
	security := s.API.Spec.SecurityContext
	if security == nil || security.FSGroup == nil {
		return 0, nil
	}
	for _, v := range pod.volumes {
		// It never walks an in-tree NFS volume or a read-only one.
		if (v.mounted || v.plugin == emptyDirPlugin) && !writtenByKubelet(v.plugin) && v.plugin != nfsPlugin && !v.readOnly {
			dirs = append(dirs, v)
		}
	}
	return *security.FSGroup, dirs
}

func (co *Collector) startWalks(seen *survey, pod *podDir, s evidence.Subject, now time.Time) []try.Waiter {
	var started []try.Waiter
	group, dirs := walkable(pod, s)
	for _, v := range dirs {
		// A walk begins after the volume is mounted, and begins again under a new kubelet.
		after := latestOf(pod.made, v.published, seen.kubeletStarted)
		w := co.walks[v.path]
		if w == nil || !w.Outstanding() && after.Sub(w.tree.after) > time.Second {
			w = &walk{tree: &tree{root: filepath.Join(seen.root, v.path), group: group, after: after}}
			co.walks[v.path] = w
		}
		if w.asked = now; w.Outstanding() {
			continue
		}
		// Keep off a volume that the kubelet has no more to do with, or wants to unmount.
		if last, _ := w.Latest(); last.finished || s.Deleting && !w.proven && !w.Began().IsZero() && !v.open && last.changed.IsZero() {
			continue
		}
		w.answered.Store(false)
		if w.Start(co.volumePool, func() position {
			return w.tree.locate(co.closed, func() { w.answered.Store(true) })
		}) {
			started = append(started, w)
		}
	}
	return started
}

// readWalks returns the walks under way, and the volumes that have yet to answer.
func (co *Collector) readWalks(pod *podDir, s evidence.Subject, now time.Time) (walks []evidence.OwnershipWalk, silent []evidence.Volume) {
	group, dirs := walkable(pod, s)
	for _, v := range dirs {
		w := co.walks[v.path]
		if w == nil {
			continue
		}
		at, _ := w.Latest()
		// Until it has listed the first directories the kubelet changes nothing, but has them open.
		w.note(at, v.open && !s.Deleting && v.plugin != emptyDirPlugin, now)
		if !w.proven {
			if w.Outstanding() && !w.answered.Load() {
				volume := volumeOf(pod, s, v)
				volume.State, volume.Silent = evidence.VolumeSilent, max(0, now.Sub(w.Began()))
				silent = append(silent, volume)
			}
			continue
		}
		found := evidence.OwnershipWalk{Volume: volumeOf(pod, s, v), Group: group, Share: w.last.share, Idle: now.Sub(w.moved)}
		if spent := w.last.changed.Sub(w.last.first); w.last.share >= 0.01 && spent >= time.Second {
			found.Left = time.Duration(float64(spent) * (1 - w.last.share) / w.last.share)
		}
		walks = append(walks, found)
	}
	return walks, silent
}

func (w *walk) note(at position, open bool, now time.Time) {
	advanced := at.changed.After(w.last.changed)
	switch {
	case at.finished:
		w.proven = false
	case advanced && !w.proven && at.changed.Before(now):
		w.proven, w.moved = true, at.changed
	case advanced, open && at.changed.IsZero():
		// From here on the volume's clock, which may be a server's, is not trusted.
		w.proven, w.moved = true, now
	}
	if advanced {
		w.last = at
	}
}

func latestOf(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

const (
	// maxDepth bounds the descent into a tree that a pod has made.
	maxDepth = 64
	// A directory's entries are weighed if they are at most maxWeighed and it is at least minWeighedShare of the volume.
	maxWeighed      = 32
	minWeighedShare = 0.1
)

// tree finds how far the kubelet has come in a volume, from the marks that it leaves.
//
// The kubelet goes depth first, in the order in which each directory lists its entries, and changes a directory after its
// contents. A changed file has the group, and a ctime after the mount, even if it had that group before. So in each
// directory the changed entries come first, and a binary search finds the one that the kubelet is in. That costs a
// listing of the directories on one path, and a few dozen calls of lstat.
type tree struct {
	root  string
	group int64
	after time.Time
	// levels has the listings along the last path, as the upper ones serve for long.
	levels []*listing
	// first is when the walk changed its first file.
	first time.Time
}

// position is how far a walk has come.
type position struct {
	finished bool
	share    float64
	// path is the entry that is next to be changed.
	path string
	// first and changed are when the first and the latest file were changed; zero if none was.
	first, changed time.Time
}

// locate calls answered once the volume has shown that it is alive. What cannot be read counts as unchanged.
func (t *tree) locate(ctx context.Context, answered func()) position {
	dir, err := openDir(unix.AT_FDCWD, t.root)
	if err != nil {
		answered()
		return position{}
	}
	defer func() { dir.close() }()
	_, finished := t.changedAt(dir, ".")
	answered()
	if finished {
		return position{finished: true}
	}

	var at position
	span := 1.0
	for depth := range maxDepth {
		list, err := t.listing(ctx, depth, at.path, dir, span)
		if err != nil || list.count == 0 {
			break
		}
		next := sort.Search(list.count, func(i int) bool {
			when, changed := t.changedAt(dir, list.name(dir, i))
			if changed {
				at.changed = latestOf(at.changed, when)
			}
			return !changed
		})
		if next > 0 && t.first.IsZero() {
			// A walk begins with the first file. Changes elsewhere only are those of some other writer.
			if t.first = t.firstChange(dir); t.first.IsZero() {
				return position{}
			}
		}
		before, within := list.shares(next)
		at.share, span = at.share+span*before, span*within
		if next == list.count {
			break
		}
		name := list.name(dir, next)
		at.path = path.Join(at.path, name)
		inner, err := openDir(int(dir), name)
		if err != nil {
			break // it is a file
		}
		dir.close()
		dir = inner
	}
	if at.changed.IsZero() {
		return position{}
	}
	at.first = t.first
	return at
}

func (t *tree) listing(ctx context.Context, depth int, path string, d directory, span float64) (*listing, error) {
	if depth < len(t.levels) && t.levels[depth].path == path {
		return t.levels[depth], nil
	}
	t.levels = t.levels[:depth]
	list, err := d.list(ctx, maxEntries)
	if err != nil {
		return nil, err
	}
	list.path = path
	if list.count <= maxWeighed && span >= minWeighedShare {
		list.weights = []float64{0}
		for i := range list.count {
			list.weights = append(list.weights, list.weights[i]+d.estimate(ctx, list.name(d, i), maxEstimateDepth))
		}
	}
	t.levels = append(t.levels, list)
	return list, nil
}

func (t *tree) changedAt(d directory, name string) (time.Time, bool) {
	stat, err := d.stat(name)
	when := time.Unix(stat.Ctim.Unix())
	return when, err == nil && int64(stat.Gid) == t.group && !when.Before(t.after)
}

// firstChange returns when the first file under d was changed; zero if it was not, or only by being written to.
func (t *tree) firstChange(d directory) time.Time {
	var first time.Time
	for range maxDepth {
		names, err := d.batch(0)
		if err != nil || len(names) == 0 {
			break
		}
		when, changed := t.changedAt(d, names[0])
		if stat, err := d.stat(names[0]); !changed || err != nil || stat.Mtim == stat.Ctim {
			return time.Time{}
		}
		first = when
		if d, err = openDir(int(d), names[0]); err != nil {
			break
		}
		defer d.close()
	}
	return first
}

const (
	// maxEntries is the longest listing that is read. Its index takes about a megabyte.
	maxEntries = 16 << 20
	// An estimate reads at most maxEstimateEntries of one directory on each of maxEstimateDepth levels, and looks at
	// estimateSamples of them.
	maxEstimateEntries = 2048
	maxEstimateDepth   = 8
	estimateSamples    = 16
	// bytesPerEntry is about what an entry adds to the size of a directory on ext4, XFS and btrfs.
	bytesPerEntry = 32
)

// directory is an open directory. Everything in a volume is the pod's to choose, so it is reached only from one of
// these, a name at a time, and never through a symbolic link.
type directory int

func openDir(parent int, name string) (directory, error) {
	const flags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Openat(parent, name, flags|unix.O_NOATIME, 0)
	if errors.Is(err, unix.EPERM) {
		fd, err = unix.Openat(parent, name, flags, 0)
	}
	return directory(fd), err
}

func (d directory) close() { _ = unix.Close(int(d)) } // nothing was written

func (d directory) stat(name string) (unix.Stat_t, error) {
	var stat unix.Stat_t
	err := unix.Fstatat(int(d), name, &stat, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT)
	return stat, err
}

// batch returns the next few hundred names from an offset, in the filesystem's order; none at the end.
func (d directory) batch(offset int64) ([]string, error) {
	if _, err := unix.Seek(int(d), offset, io.SeekStart); err != nil {
		return nil, err
	}
	var buffer [8 << 10]byte
	for {
		n, err := unix.Getdents(int(d), buffer[:])
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return nil, err
		}
		if _, _, names := unix.ParseDirent(buffer[:n], -1, nil); len(names) > 0 {
			return names, nil
		}
	}
}

// listing is an index of a directory's entries. It keeps where each batch begins, rather than millions of names.
type listing struct {
	path    string
	count   int
	batches []batchStart
	// weights estimates the number of files before each entry, and ends with that of all. Without it entries count as equal.
	weights []float64

	// names is the batch that was read last, which begins with entry number from.
	names []string
	from  int
}

type batchStart struct {
	offset int64
	entry  int
}

// list indexes the directory, stopping soon after limit entries.
func (d directory) list(ctx context.Context, limit int) (*listing, error) {
	l := &listing{}
	for offset := int64(0); l.count < limit; {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		names, err := d.batch(offset)
		if err != nil {
			return nil, err
		}
		if len(names) == 0 {
			break
		}
		l.batches = append(l.batches, batchStart{offset, l.count})
		l.names, l.from = names, l.count
		l.count += len(names)
		if offset, err = unix.Seek(int(d), 0, io.SeekCurrent); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// name returns that of entry i, or "" if the directory no longer has so many.
func (l *listing) name(d directory, i int) string {
	if i < l.from || i >= l.from+len(l.names) {
		start := l.batches[sort.Search(len(l.batches), func(b int) bool { return l.batches[b].entry > i })-1]
		l.names, _ = d.batch(start.offset) // a failure leaves no names
		l.from = start.entry
	}
	if i >= l.from+len(l.names) {
		return ""
	}
	return l.names[i-l.from]
}

// shares returns the parts of the directory's files that lie before entry i, and within it.
func (l *listing) shares(i int) (before, within float64) {
	if l.weights == nil {
		return float64(i) / float64(l.count), 1 / float64(l.count)
	}
	total := l.weights[l.count]
	return l.weights[i] / total, (l.weights[min(i+1, l.count)] - l.weights[i]) / total
}

// estimate guesses how many files an entry stands for, by taking one of its directories as typical of the rest. This is
// what keeps an empty lost+found beside a full data directory from counting as half of the volume.
func (d directory) estimate(ctx context.Context, name string, depth int) float64 {
	if depth == 0 {
		return 1
	}
	inner, err := openDir(int(d), name)
	if err != nil {
		return 1
	}
	defer inner.close()
	list, err := inner.list(ctx, maxEstimateEntries)
	if err != nil || list.count == 0 {
		return 1
	}
	entries := float64(list.count)
	if stat, err := inner.stat("."); err == nil && list.count >= maxEstimateEntries {
		entries = max(entries, float64(stat.Size/bytesPerEntry))
	}

	samples, dirs := min(list.count, estimateSamples), 0
	var typical string
	var fullest int64 = -1
	for i := range samples {
		name := list.name(inner, i*list.count/samples)
		if stat, err := inner.stat(name); err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			dirs++
			// Most files are in the fuller directories, so one of those is the better guide.
			if fullness := stat.Size + int64(stat.Nlink)*bytesPerEntry; fullness > fullest {
				typical, fullest = name, fullness
			}
		}
	}
	if dirs == 0 {
		return 1 + entries
	}
	share := float64(dirs) / float64(samples)
	return 1 + entries*(1-share+share*inner.estimate(ctx, typical, depth-1))
}

package volumes

import (
	"context"
	"path"
	"sort"
	"time"

	"golang.org/x/sys/unix"
)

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

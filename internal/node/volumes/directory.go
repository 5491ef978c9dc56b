package volumes

import (
	"context"
	"errors"
	"io"
	"sort"

	"golang.org/x/sys/unix"
)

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

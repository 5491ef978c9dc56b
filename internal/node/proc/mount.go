package proc

import (
	"fmt"
	"net/netip"
	"os"
	"path"
	"strings"

	"github.com/moby/sys/mountinfo"
)

const maxSymlinks = 16

// Mount is a line of a process's mount table. Its source and options are left out, as they can hold credentials.
type Mount struct {
	ID       int
	Device   string // "major:minor", the same in every mount namespace
	Root     string // the directory of the filesystem that is mounted
	Point    string
	Type     string
	ReadOnly bool
	// Server is the address of a network filesystem's server.
	Server string
	// Controllers has the options of a cgroup v1 hierarchy, such as "rw,cpu,cpuacct".
	Controllers string
}

// Remote reports whether a server or a daemon has to answer for the filesystem.
func (m Mount) Remote() bool {
	family, _, _ := strings.Cut(m.Type, ".")
	switch family {
	case "fuse", "fuseblk", "virtiofs", "nfs", "nfs4", "cifs", "smb3", "ceph", "9p", "lustre", "afs", "autofs":
		return true
	}
	return false
}

// Mounts is a mount table, in the order of mounting.
type Mounts []Mount

// Mounts reads a process's mount table, which visits none of the filesystems. It is empty if it cannot be read.
func (fs FS) Mounts(pid int) Mounts {
	table, err := os.Open(fs.Path(pid, "mountinfo"))
	if err != nil {
		return nil
	}
	defer table.Close()
	lines, _ := mountinfo.GetMountsFromReader(table, nil)
	mounts := make(Mounts, len(lines))
	for i, l := range lines {
		mounts[i] = Mount{
			ID: l.ID, Device: fmt.Sprintf("%d:%d", l.Major, l.Minor), Root: l.Root, Point: l.Mountpoint, Type: l.FSType,
			Server:   serverIn(l.VFSOptions),
			ReadOnly: strings.HasPrefix(l.Options, "ro"),
		}
		if l.FSType == "cgroup" {
			mounts[i].Controllers = l.VFSOptions
		}
	}
	return mounts
}

func serverIn(options string) string {
	for option := range strings.SplitSeq(options, ",") {
		if value, ok := strings.CutPrefix(option, "addr="); ok {
			if address, err := netip.ParseAddr(value); err == nil {
				return address.String()
			}
		}
	}
	return ""
}

// System reports whether the mount is the root filesystem or /run. Any other may be a pod's volume, on which even the
// reading of a link can hang.
func (m Mount) System() bool { return m.Point == "/" || m.Point == "/run" && m.Type == "tmpfs" }

// Holding returns the mount that a clean, absolute path lies on, judging by its text alone.
func (ms Mounts) Holding(file string) Mount {
	var best Mount
	for _, m := range ms {
		if Within(file, m.Point) && len(m.Point) >= len(best.Point) {
			best = m
		}
	}
	return best
}

// Entry names a directory entry by its filesystem and its place there, which are the same under each path that leads to it.
func (ms Mounts) Entry(file string) string {
	m := ms.Holding(path.Dir(file))
	return m.Device + path.Join(m.Root, strings.TrimPrefix(file, m.Point))
}

// Resolve is Holding for a path that may lead through symbolic links. It follows them as the process would, but never
// reads one in a volume: from there on it goes by the path's text.
func (fs FS) Resolve(pid int, ms Mounts, file string) Mount {
	here, rest := "/", strings.Split(file, "/")
	for links := 0; len(rest) > 0 && links < maxSymlinks; {
		next := path.Join(here, rest[0])
		rest = rest[1:]
		if m := ms.Holding(next); m.Remote() && m.Type != "autofs" && m.Point != "/" {
			return m // the process has not got past it
		} else if !m.System() || inVolume(next) {
			return ms.Holding(path.Join(next, path.Join(rest...)))
		}
		target, err := os.Readlink(fs.Path(pid, "root"+next))
		if err != nil {
			here = next
			continue
		}
		links++
		rest = append(strings.Split(target, "/"), rest...)
		if path.IsAbs(target) {
			here = "/"
		}
	}
	return ms.Holding(here)
}

// Within reports whether a clean path is dir or lies below it.
func Within(file, dir string) bool {
	rest, ok := strings.CutPrefix(file, dir)
	return ok && dir != "" && (rest == "" || rest[0] == '/' || dir == "/")
}

package proc

import (
	"fmt"
	"iter"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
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

// A VolumePath is a path in one of the kubelet's directories for a pod's volumes: pods/UID/volumes/PLUGIN/NAME,
// pods/UID/volume-subpaths/NAME or pods/UID/volumeDevices.
type VolumePath struct {
	// PodDir is the path up to and including the UID.
	PodDir, UID string
	// Name is empty for a device, and for a path that ends above a volume. Plugin is empty for a subPath too.
	Plugin, Name string
	// Rest is what follows Name, from the slash on.
	Rest string
}

// VolumePaths parses a path from the kernel, in which the kubelet's directory may go by another name than its configured
// one. So it yields a reading for each "pods" in the path. Only the first that names a known pod can be trusted, as a
// pod chooses the names within its volumes.
func VolumePaths(file string) iter.Seq[VolumePath] {
	return func(yield func(VolumePath) bool) {
		for rest := file; ; {
			_, after, found := strings.Cut(rest, "/pods/")
			if !found {
				return
			}
			rest = file[len(file)-len(after)-1:]
			uid, below, _ := strings.Cut(after, "/")
			if uid == "" || !strings.HasPrefix(below, "volume") {
				continue
			}
			at := VolumePath{PodDir: strings.TrimSuffix(file, "/"+below), UID: uid}
			switch area, below, _ := strings.Cut(below, "/"); area {
			case "volumes":
				at.Plugin, below, _ = strings.Cut(below, "/")
				fallthrough
			case "volume-subpaths":
				at.Name, _, _ = strings.Cut(below, "/")
				at.Rest = below[len(at.Name):]
			}
			if !yield(at) {
				return
			}
		}
	}
}

func inVolume(file string) bool {
	for range VolumePaths(file) {
		return true
	}
	return false
}

// Suspended returns, by "major:minor", the block devices on which all I/O waits because a device-mapper device is
// suspended: that device, and those stacked on it. The value is the name of the suspended one. sys is where sysfs is.
func Suspended(sys string) map[string]string {
	held := map[string]string{}
	var hold func(device, name string)
	hold = func(device, name string) {
		dir := path.Join(sys, "class/block", device)
		if number := Text(dir + "/dev"); number != "" && held[number] == "" {
			held[number] = name
			holders, _ := os.ReadDir(dir + "/holders")
			for _, holder := range holders {
				hold(holder.Name(), name)
			}
		}
	}
	devices, _ := filepath.Glob(path.Join(sys, "class/block/dm-*")) // the pattern is valid
	for _, dir := range devices {
		if read(dir+"/dm/suspended") == "1\n" {
			hold(path.Base(dir), Text(dir+"/dm/name"))
		}
	}
	return held
}

// FileID tells a file from all others on the node. A pipe has no Device.
type FileID struct {
	Device string // as in Mount
	Inode  uint64
}

// OpenFile is what the kernel says of a descriptor, without visiting its file.
type OpenFile struct {
	// ID has no Inode before Linux 5.14, unless the descriptor holds a lock.
	ID                    FileID
	Locked, Reads, Writes bool
	// FUSE is the connection that a descriptor of /dev/fuse serves, where the kernel tells. It is its device's minor number.
	FUSE string
}

// OpenFile reads one descriptor of a process.
func (v *View) OpenFile(pid, fd int) OpenFile {
	return parseFDInfo(read(v.Path(pid, "fdinfo/"+strconv.Itoa(fd))), v.Mounts(pid))
}

func parseFDInfo(text string, ms Mounts) (f OpenFile) {
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); key {
		case "ino":
			f.ID.Inode, _ = strconv.ParseUint(value, 10, 64)
		case "lock":
			f.ID, _, _ = parseLock(value)
			f.Locked = true
		case "flags":
			flags, _ := strconv.ParseInt(value, 8, 64)
			f.Reads, f.Writes = flags&unix.O_ACCMODE != unix.O_WRONLY, flags&unix.O_ACCMODE != unix.O_RDONLY
		case "fuse_connection":
			f.FUSE = value
		case "mnt_id":
			id, _ := strconv.Atoi(value)
			for _, m := range ms {
				if m.ID == id {
					f.ID.Device = m.Device
				}
			}
		}
	}
	return f
}

// Locks is the node's table of file locks. One whose holder cannot be seen from here is left out.
type Locks struct {
	Locked map[FileID]bool
	// Queued has the file that each waiting process is to lock.
	Queued map[int]FileID
}

// Locks reads that table once.
func (v *View) Locks() Locks {
	return v.locks.get("", func() Locks {
		locks := Locks{map[FileID]bool{}, map[int]FileID{}}
		for line := range strings.Lines(read(v.NodePath("locks"))) {
			file, pid, waits := parseLock(line)
			if locks.Locked[file] = true; waits {
				locks.Queued[pid] = file
			}
		}
		return locks
	})
}

// parseLock reads a line such as "1: FLOCK ADVISORY WRITE 977 00:1a:42 0 EOF", in which an arrow marks a waiter.
func parseLock(line string) (file FileID, pid int, waits bool) {
	line, waits = strings.Replace(line, "->", "", 1), strings.Contains(line, "->")
	var word string
	var major, minor uint32
	if _, err := fmt.Sscanf(line, "%s %s %s %s %d %x:%x:%d", &word, &word, &word, &word, &pid, &major, &minor, &file.Inode); err != nil {
		return FileID{}, 0, false
	}
	file.Device = fmt.Sprintf("%d:%d", major, minor)
	return file, pid, waits
}

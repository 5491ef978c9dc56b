package proc

import (
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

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

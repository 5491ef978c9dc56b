package proc

import (
	"fmt"
	"strconv"
	"strings"
)

// FileID tells a file from all others on the node.
type FileID struct {
	Device string // as in Mount
	Inode  uint64
}

// Lock is a locked file. Holder is zero if the kernel does not say who holds it.
type Lock struct {
	Holder  int
	Waiters []int
}

// Locks reads the node's file locks.
func (fs FS) Locks() map[FileID]Lock { return parseLocks(read(fs.NodePath("locks"))) }

// parseLocks reads lines such as "1: FLOCK ADVISORY WRITE 977 00:1a:42 0 EOF", where an arrow marks a waiter.
func parseLocks(text string) map[FileID]Lock {
	locks := map[FileID]Lock{}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		waits := len(fields) > 1 && fields[1] == "->"
		if waits {
			fields = fields[1:]
		}
		if len(fields) < 6 {
			continue
		}
		var major, minor uint32
		var file FileID
		if _, err := fmt.Sscanf(fields[5], "%x:%x:%d", &major, &minor, &file.Inode); err != nil {
			continue
		}
		file.Device = fmt.Sprintf("%d:%d", major, minor)
		pid, _ := strconv.Atoi(fields[4])
		lock := locks[file]
		switch {
		case pid <= 0: // the lock belongs to an open file rather than a process
		case waits:
			lock.Waiters = append(lock.Waiters, pid)
		case lock.Holder == 0:
			lock.Holder = pid
		}
		locks[file] = lock
	}
	return locks
}

// OpenFile identifies the file behind a descriptor without visiting it, and says whether the descriptor holds a lock.
// Kernels before 5.14 do not tell.
func (fs FS) OpenFile(pid, fd int, ms Mounts) (file FileID, locked bool) {
	return parseFDInfo(read(fs.Path(pid, "fdinfo/"+strconv.Itoa(fd))), ms)
}

func parseFDInfo(text string, ms Mounts) (file FileID, locked bool) {
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		value = strings.TrimSpace(value)
		switch key {
		case "ino":
			file.Inode, _ = strconv.ParseUint(value, 10, 64)
		case "lock":
			locked = true
		case "mnt_id":
			id, _ := strconv.Atoi(value)
			for _, m := range ms {
				if m.ID == id {
					file.Device = m.Device
				}
			}
		}
	}
	return file, locked
}

package proc

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// Syscall is the system call that a sleeping thread is in. It is zero if there is none.
type Syscall struct {
	known  bool
	number int
	args   [6]uint64
}

// operand says how a system call names its file.
type operand int

const (
	byDescriptor operand = iota + 1 // the first argument
	byPath                          // the first argument
	byPathAt                        // a directory's descriptor, then a path
)

var operands = map[int]operand{
	unix.SYS_READ: byDescriptor, unix.SYS_WRITE: byDescriptor, unix.SYS_READV: byDescriptor,
	unix.SYS_WRITEV: byDescriptor, unix.SYS_PREAD64: byDescriptor, unix.SYS_PWRITE64: byDescriptor,
	unix.SYS_FSYNC: byDescriptor, unix.SYS_FDATASYNC: byDescriptor, unix.SYS_SYNCFS: byDescriptor,
	unix.SYS_FSTATFS: byDescriptor, unix.SYS_GETDENTS64: byDescriptor, unix.SYS_FTRUNCATE: byDescriptor,
	unix.SYS_FALLOCATE: byDescriptor, unix.SYS_FCHMOD: byDescriptor, unix.SYS_FCHOWN: byDescriptor,
	unix.SYS_FCHDIR: byDescriptor, unix.SYS_FLOCK: byDescriptor, unix.SYS_FCNTL: byDescriptor,
	unix.SYS_SENDFILE: byDescriptor, unix.SYS_SPLICE: byDescriptor, unix.SYS_CONNECT: byDescriptor,
	unix.SYS_RECVFROM: byDescriptor, unix.SYS_RECVMSG: byDescriptor, unix.SYS_SENDTO: byDescriptor, unix.SYS_SENDMSG: byDescriptor,

	unix.SYS_STATFS: byPath, unix.SYS_CHDIR: byPath, unix.SYS_EXECVE: byPath, unix.SYS_MOUNT: byPath,
	unix.SYS_UMOUNT2: byPath, unix.SYS_TRUNCATE: byPath, unix.SYS_GETXATTR: byPath, unix.SYS_LGETXATTR: byPath,
	unix.SYS_SETXATTR: byPath, unix.SYS_LSETXATTR: byPath, unix.SYS_LISTXATTR: byPath, unix.SYS_LLISTXATTR: byPath,

	unix.SYS_OPENAT: byPathAt, unix.SYS_OPENAT2: byPathAt, unix.SYS_STATX: byPathAt, unix.SYS_MKDIRAT: byPathAt,
	unix.SYS_MKNODAT: byPathAt, unix.SYS_UNLINKAT: byPathAt, unix.SYS_READLINKAT: byPathAt,
	unix.SYS_FACCESSAT: byPathAt, unix.SYS_FACCESSAT2: byPathAt, unix.SYS_FCHMODAT: byPathAt,
	unix.SYS_FCHOWNAT: byPathAt, unix.SYS_RENAMEAT2: byPathAt, unix.SYS_UTIMENSAT: byPathAt,
	unix.SYS_OPEN_TREE: byPathAt,
}

// parseSyscall reads a line of a number, six arguments and two registers.
func parseSyscall(text string) Syscall {
	call := Syscall{known: true}
	a := &call.args
	if _, err := fmt.Sscan(text, &call.number, &a[0], &a[1], &a[2], &a[3], &a[4], &a[5]); err != nil || call.number < 0 {
		return Syscall{}
	}
	return call
}

// Descriptor returns the descriptor that the call is made on, if it is a call of that kind.
func (c Syscall) Descriptor() (fd int, ok bool) {
	return int(int32(c.args[0])), c.known && operands[c.number] == byDescriptor
}

// File returns the absolute path, as the process sees it, of the file that one of its threads is making a call on.
// It reads the path from the process's memory, which stops nothing.
func (fs FS) File(pid int, call Syscall) string {
	if !call.known {
		return ""
	}
	kind, ok := operands[call.number]
	if !ok {
		kind = archOperands[call.number]
	}
	fd, name := unix.AT_FDCWD, ""
	first := int(int32(call.args[0]))
	switch kind {
	case byDescriptor:
		fd = first
	case byPath:
		name = fs.stringAt(pid, call.args[0])
	case byPathAt:
		fd, name = first, fs.stringAt(pid, call.args[1])
	}
	switch {
	case path.IsAbs(name):
	case fd != unix.AT_FDCWD:
		name = path.Join(fs.Descriptor(pid, fd), name)
	case name != "":
		name = path.Join(fs.Link(pid, "cwd"), name)
	}
	if !path.IsAbs(name) {
		return ""
	}
	return path.Clean(name)
}

func (fs FS) stringAt(pid int, address uint64) string {
	if address == 0 || address > math.MaxInt64 {
		return ""
	}
	mem, err := os.Open(fs.Path(pid, "mem"))
	if err != nil {
		return ""
	}
	defer mem.Close()
	buf := make([]byte, unix.PathMax)
	n, _ := mem.ReadAt(buf, int64(address))
	if s, _, ended := bytes.Cut(buf[:n], []byte{0}); ended {
		return string(s)
	}
	return ""
}

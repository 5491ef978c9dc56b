package proc

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const maxFrames = 24

// Thread is where one thread is in the kernel.
type Thread struct {
	TID int
	Status
	Wchan string
	Stack []string // innermost first; empty without CAP_SYS_ADMIN
	Call  Syscall
	// IO counts its finished reads and writes, as text that is only to be compared. It is read only in a wait that wakes by itself.
	IO string
}

// Status is the part of a thread's status file that tells why it does not move.
type Status struct {
	State byte
	// UIDs are the real, effective, saved and filesystem user IDs.
	UIDs [4]int
	// InnerPID is the process's number in its own PID namespace.
	InnerPID int
	// Sleeps counts the times that the thread went to sleep. While it stands still, the thread has not woken.
	Sleeps                            uint64
	Pending, Blocked, Ignored, Caught Signals
}

// Signals is a set of signals.
type Signals uint64

// Has reports whether the set contains sig.
func (s Signals) Has(sig unix.Signal) bool { return s&(1<<(sig-1)) != 0 }

// Status reads the status of a process's first thread.
func (fs FS) Status(pid int) (Status, bool) { return parseStatus(read(fs.Path(pid, "status"))) }

// Threads reads up to limit threads of a process. Those that wait for work, as most do, cost one read and are only
// counted. The first thread is always returned, and first.
func (fs FS) Threads(pid, limit int) (threads []Thread, idle int) {
	tids := numbered(fs.Path(pid, "task"))
	for _, tid := range tids[:min(len(tids), limit)] {
		dir := fs.Path(pid, "task/"+strconv.Itoa(tid)+"/")
		t := Thread{TID: tid, Wchan: symbol(read(dir + "wchan"))}
		if tid != pid && waitsForWork(t.Wchan) {
			idle++
			continue
		}
		var ok bool
		if t.Status, ok = parseStatus(read(dir + "status")); !ok {
			continue
		}
		if t.State != 'R' {
			t.Stack = parseStack(read(dir + "stack"))
			t.Call = parseSyscall(read(dir + "syscall"))
			if slices.Contains(t.Stack, "rpc_wait_bit_killable") || slices.Contains(t.Stack, "fanotify_handle_event") {
				t.IO = read(dir + "io")
			}
		}
		if tid == pid {
			threads = slices.Insert(threads, 0, t)
		} else {
			threads = append(threads, t)
		}
	}
	return threads, idle
}

func waitsForWork(wchan string) bool {
	return strings.Contains(wchan, "futex") || strings.Contains(wchan, "nanosleep") ||
		wchan == "ep_poll" || wchan == "do_epoll_wait"
}

// parseStatus is written here because procfs leaves out the state and the signal masks.
func parseStatus(text string) (Status, bool) {
	var s Status
	mask := func(hex string) Signals {
		n, _ := strconv.ParseUint(hex, 16, 64)
		return Signals(n)
	}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(line, ":")
		if value = strings.TrimSpace(value); value == "" {
			continue
		}
		switch key {
		case "State":
			s.State = value[0]
		case "Uid":
			_, _ = fmt.Sscan(value, &s.UIDs[0], &s.UIDs[1], &s.UIDs[2], &s.UIDs[3]) // the kernel writes all four
		case "NSpid":
			s.InnerPID, _ = strconv.Atoi(value[strings.LastIndexByte(value, '\t')+1:])
		case "voluntary_ctxt_switches":
			s.Sleeps, _ = strconv.ParseUint(value, 10, 64)
		case "SigPnd", "ShdPnd":
			s.Pending |= mask(value)
		case "SigBlk":
			s.Blocked = mask(value)
		case "SigIgn":
			s.Ignored = mask(value)
		case "SigCgt":
			s.Caught = mask(value)
		}
	}
	return s, s.State != 0
}

// parseStack keeps the function of each line such as "[<0>] fuse_get_req+0x19d/0x2d0 [fuse]".
func parseStack(text string) []string {
	var frames []string
	for line := range strings.Lines(text) {
		_, frame, _ := strings.Cut(line, "] ")
		if name := symbol(frame); name != "" && len(frames) < maxFrames {
			frames = append(frames, name)
		}
	}
	return frames
}

// symbol drops an offset, a module and the compiler's suffixes, such as ".isra.0". The kernel writes 0 for no symbol.
func symbol(s string) string {
	if end := strings.IndexAny(s, "+. \n"); end >= 0 {
		s = s[:end]
	}
	if strings.HasPrefix(s, "0") {
		return ""
	}
	return strings.Clone(s)
}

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
	bySource                        // the first argument, unless that is no path, as with SERVER:/export or tmpfs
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

	unix.SYS_STATFS: byPath, unix.SYS_CHDIR: byPath, unix.SYS_EXECVE: byPath, unix.SYS_MOUNT: bySource,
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
	case byPath, bySource:
		name = fs.stringAt(pid, call.args[0])
	case byPathAt:
		fd, name = first, fs.stringAt(pid, call.args[1])
	}
	switch {
	case path.IsAbs(name):
	case fd != unix.AT_FDCWD:
		name = path.Join(fs.Descriptor(pid, fd), name)
	case name != "" && kind != bySource:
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

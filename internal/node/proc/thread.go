package proc

import (
	"fmt"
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

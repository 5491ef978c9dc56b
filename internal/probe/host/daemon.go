package host

import (
	"context"
	"net"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

var runtimeNames = []string{"containerd", "crio", "cri-dockerd"}

// findRuntime keeps pr.runtime on the process behind the runtime's socket, and pr.turf on where that process runs.
// While the runtime is down, its turf stays what it was, or is taken to be that of PID 1.
func (l *look) findRuntime(ctx context.Context) {
	if l.runtime != nil && l.table[l.runtime.PID] == l.runtime && !l.runtime.Dead() {
		return
	}
	l.runtime = l.table[listener(ctx, l.node.Runtime.Socket)]
	// Behind socket activation or another proxy, the listener is not the runtime.
	if l.runtime != nil && !slices.Contains(runtimeNames, l.runtime.Comm) {
		if named := l.namedRuntime(ctx, l.runtime.PID); named != nil || l.runtime.PID == 1 {
			l.runtime = named
		}
	}
	pid := 1
	if l.runtime != nil {
		pid = l.runtime.PID
	} else if l.turf.mounts != "" {
		return
	}
	home, ok := l.turfOf(ctx, pid)
	if !ok {
		l.runtime = nil
	} else if !home.same(l.turf) {
		l.turf = home
		for _, p := range l.table {
			p.id = nil
		}
	}
}

// namedRuntime finds the oldest process with a runtime's name on the same turf as another.
func (l *look) namedRuntime(ctx context.Context, beside int) *process {
	home, _ := l.turfOf(ctx, beside)
	var found *process
	for _, p := range l.table {
		if slices.Contains(runtimeNames, p.Comm) && (found == nil || byAge(p, found) < 0) {
			if there, ok := l.turfOf(ctx, p.PID); ok && there.same(home) {
				found = p
			}
		}
	}
	return found
}

func (l *look) turfOf(ctx context.Context, pid int) (turf, bool) {
	home, _ := l.turfs.do(ctx, pid, func() turf { return readTurf(l.fs, pid) })
	return home, home.mounts != ""
}

func (t turf) same(o turf) bool {
	return t.mounts == o.mounts && t.uid == o.uid && slices.Equal(t.outer, o.outer)
}

// listener returns the PID that listens on a socket, or zero. The kernel answers even if that process is stopped.
func listener(ctx context.Context, socket string) int {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(socket, "unix://"))
	if err != nil {
		return 0
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0
	}
	var pid int
	_ = raw.Control(func(fd uintptr) {
		if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(cred.Pid)
		}
	})
	return pid
}

package socket

import (
	"context"
	"net"

	"golang.org/x/sys/unix"
)

// Listener returns the process that listens on the endpoint, as PeerPID does. It sends nothing, and the kernel answers
// even if that process is stopped.
func Listener(ctx context.Context, endpoint string) (pid int, err error) {
	conn, err := Dial(ctx, endpoint)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	return PeerPID(conn), nil
}

// PeerPID returns the process at the other end of a unix socket. It is zero for any other connection, and for a peer in
// a PID namespace that cannot be seen from here.
func PeerPID(conn net.Conn) (pid int) {
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return 0
	}
	if raw, err := unixConn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed connection has no peer
			if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(cred.Pid)
			}
		})
	}
	return pid
}

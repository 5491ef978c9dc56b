// Package peer tells which process is at the other end of a unix socket.
package peer

import (
	"net"
	"syscall"
)

// PID returns zero if the connection is no unix socket, or the peer is in a PID namespace that cannot be seen from here.
func PID(conn net.Conn) int {
	unix, ok := conn.(*net.UnixConn)
	if !ok {
		return 0
	}
	raw, err := unix.SyscallConn()
	if err != nil {
		return 0
	}
	pid := 0
	_ = raw.Control(func(fd uintptr) { // a closed connection has no peer
		if cred, err := syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED); err == nil {
			pid = int(cred.Pid)
		}
	})
	return pid
}

package proxy

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// ioBuffer is how much gRPC reads or writes with one system call.
	ioBuffer = 64 << 10
	// sendBuffer lets a list leave in one go, as far as net.core.wmem_max allows.
	sendBuffer = 1 << 20
)

// rawSocket is a connection that reads and writes with raw system calls, which is safe because it is non-blocking.
// unix.Read and unix.Write will not do: they notify Go's scheduler, which wakes its sysmon thread. On an idle node,
// where each call finds the relay asleep, that thread would take a sixth of the relay's CPU time.
type rawSocket struct {
	*net.UnixConn
	raw syscall.RawConn
}

func newSocket(conn net.Conn) net.Conn {
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return conn
	}
	raw, err := unixConn.SyscallConn()
	if err != nil {
		return conn
	}
	_ = unixConn.SetWriteBuffer(sendBuffer) // the default is only slower
	return rawSocket{unixConn, raw}
}

func (s rawSocket) Read(p []byte) (int, error) {
	n, err := s.transfer("read", s.raw.Read, unix.SYS_READ, p)
	if n == 0 && len(p) > 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (s rawSocket) Write(p []byte) (written int, err error) {
	for written < len(p) {
		n, err := s.transfer("write", s.raw.Write, unix.SYS_WRITE, p[written:])
		if err != nil {
			return written, err
		}
		written += n
	}
	return written, nil
}

// transfer makes the system call, and again each time that the socket is ready, until it has moved bytes or failed.
func (s rawSocket) transfer(op string, whenReady func(func(fd uintptr) bool) error, trap uintptr, p []byte) (int, error) {
	var result struct {
		n     uintptr
		errno unix.Errno
	}
	err := whenReady(func(fd uintptr) bool {
		for result.errno = unix.EINTR; result.errno == unix.EINTR; {
			result.n, _, result.errno = unix.RawSyscall(trap, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
		}
		return result.errno != unix.EAGAIN
	})
	switch {
	case err != nil:
		return 0, err
	case result.errno != 0:
		return 0, &net.OpError{Op: op, Net: "unix", Source: s.LocalAddr(), Addr: s.RemoteAddr(), Err: os.NewSyscallError(op, result.errno)}
	}
	return int(result.n), nil
}

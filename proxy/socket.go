package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/relay/feed"
)

// maxSocketPath is what fits in the kernel's sockaddr_un.
const maxSocketPath = 107

// Listen makes a socket that only its owner can use, and its directory if need be. It replaces a socket that nobody
// serves. It refuses a path that leads to one of the upstreams, to a socket that is being served, or to anything else.
//
// Closing the listener leaves the socket in place, since another process may be serving it by then.
func Listen(path string, upstreams ...string) (*net.UnixListener, error) {
	if err := preparePath(path, upstreams); err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", path, err)
	}
	// bind gives the file the mode of the descriptor, so there is no moment at which it is open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) }), err)
	}}
	l, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	listener, _ := l.(*net.UnixListener)
	listener.SetUnlinkOnClose(false)
	return listener, nil
}

func preparePath(path string, upstreams []string) error {
	if len(path) > maxSocketPath {
		return fmt.Errorf("the path has %d bytes, and a socket's can have %d", len(path), maxSocketPath)
	}
	for _, upstream := range upstreams {
		if upstream != "" && (destination(path) == destination(upstream) || socket.SameFile(path, upstream)) {
			return fmt.Errorf("it is the runtime's own socket, %s; crilens needs one of its own to forward from", upstream)
		}
	}
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return os.MkdirAll(filepath.Dir(path), 0o755)
	case err != nil:
		return err
	case info.Mode().Type() == fs.ModeSymlink:
		return errors.New("it is a symbolic link, not a socket, and crilens will not replace it")
	case info.Mode().Type() != fs.ModeSocket:
		return errors.New("it exists and is not a socket, and crilens will not replace it")
	}
	pid, err := socket.Listener(context.Background(), path)
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return os.Remove(path)
	case err != nil:
		return fmt.Errorf("it may be in use: %w", err)
	}
	return fmt.Errorf("it is already being served, by process %d", pid)
}

// destination follows links as far as they go, also to a file that is not there yet.
func destination(path string) string {
	const maxLinks = 40
	for range maxLinks {
		if abs, err := filepath.Abs(path); err == nil {
			path = socket.Canonical(abs)
		}
		target, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
		path = target
	}
	return path
}

// peerListener notes in the table which processes are connected, so that the observer can tell if the kubelet is.
type peerListener struct {
	net.Listener
	table *feed.Table
}

func (l peerListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return peerConn{newSocket(conn), l.table.Connected(socket.PeerPID(conn))}, nil
}

type peerConn struct {
	net.Conn
	closed func()
}

func (c peerConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

// authority is what gRPC clients send over a unix socket unless told otherwise.
const authority = "localhost"

// redial is the longest pause between attempts to reach a runtime. gRPC's default would add seconds to each outage.
const redial = 250 * time.Millisecond

// handshakeLimit is how long a call waits for a runtime that is back to take the connection. It is busy when it starts.
const handshakeLimit = 5 * time.Second

// upstream is the connection to one socket.
type upstream struct {
	path string
	conn *grpc.ClientConn
}

func newUpstream(path string) *upstream {
	u := &upstream{path: path}
	var err error
	u.conn, err = grpc.NewClient("passthrough:///"+authority,
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return u.dial(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: redial / 5, Multiplier: 2, MaxDelay: redial},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{}), grpc.MaxCallRecvMsgSize(maxMessage)),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithReadBufferSize(ioBuffer),
		grpc.WithWriteBufferSize(ioBuffer),
		grpc.WithDisableServiceConfig(),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithUserAgent("crilens"),
	)
	if err != nil {
		panic(err) // It checks only the target and the kinds of option, which never change.
	}
	return u
}

func (u *upstream) dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", u.path)
	if err != nil {
		return nil, err
	}
	return newSocket(conn), nil
}

// ready returns the connection. If that is down although the runtime is there, it waits for it to be made: gRPC would
// fail the call with the error of an earlier attempt, and a kubelet that has just started exits when its first call fails.
func (u *upstream) ready(ctx context.Context) *grpc.ClientConn {
	state := u.conn.GetState()
	if state == connectivity.Ready {
		return u.conn
	}
	trial, err := u.dial(ctx)
	if err != nil {
		return u.conn
	}
	_ = trial.Close()
	// The next attempt comes within redial. ResetConnectBackoff would hasten it, but reads a map of gRPC's unlocked.
	ctx, cancel := context.WithTimeout(ctx, handshakeLimit)
	defer cancel()
	for ; state != connectivity.Ready && state != connectivity.Shutdown; state = u.conn.GetState() {
		if u.conn.Connect(); !u.conn.WaitForStateChange(ctx, state) {
			break
		}
	}
	return u.conn
}

func (u *upstream) close() { _ = u.conn.Close() } // its only error is for closing twice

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

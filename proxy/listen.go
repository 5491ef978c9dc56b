package proxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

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

package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The descriptors that a successor or an observer inherits. An old relay starts a new binary: never renumber them.
const (
	linkFD = 3 + iota
	adminFD
	metricsFD
	proxyFD
)

// selfExe is the running binary, even when its file has been replaced or deleted.
const selfExe = "/proc/self/exe"

// link carries JSON messages between a relay and a process that it started.
type link struct {
	conn net.Conn
	in   *json.Decoder
}

// report is the outcome of a child's start. Without an error it means that the child is ready.
type report struct {
	Error string `json:"error,omitempty"`
}

// newLink closes f, which is one end of a socket pair.
func newLink(f *os.File) (*link, error) {
	defer f.Close()
	conn, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	return &link{conn, json.NewDecoder(conn)}, nil
}

// parentLink opens the link that this process inherited, and decodes the parent's first message.
func parentLink[T any](first *T) (*link, error) {
	if info, err := os.Stat(fmt.Sprintf("/proc/self/fd/%d", linkFD)); err != nil || info.Mode().Type() != os.ModeSocket {
		return nil, errors.New(`only "crilens run" starts this process`)
	}
	l, err := newLink(os.NewFile(linkFD, "link"))
	if err != nil {
		return nil, err
	}
	// A process that was started as /proc/self/exe is called "exe".
	_ = os.WriteFile("/proc/self/comm", []byte("crilens"), 0)
	return l, l.in.Decode(first)
}

// startLinked starts cmd with a link, followed by the given files, of which some may be nil.
func startLinked(cmd *exec.Cmd, files ...*os.File) (*link, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	theirs := os.NewFile(uintptr(pair[1]), "link")
	defer theirs.Close()
	l, err := newLink(os.NewFile(uintptr(pair[0]), "link"))
	if err != nil {
		return nil, err
	}
	cmd.ExtraFiles = append([]*os.File{theirs}, files...)
	if err := cmd.Start(); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func send[T any](l *link, message T) error { return json.NewEncoder(l.conn).Encode(message) }

// fail passes on the reason why this process cannot start.
func (l *link) fail(err error) { _ = send(l, report{Error: err.Error()}) }

// awaitReady sends a child its first message and waits for its report.
func awaitReady[T any](l *link, first T, limit time.Duration) error {
	_ = l.conn.SetDeadline(time.Now().Add(limit))
	var r report
	err := send(l, first)
	if err == nil {
		err = l.in.Decode(&r)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("it was not ready after %s", limit)
	case err != nil:
		return errors.New("it ended before it was ready")
	case r.Error != "":
		return errors.New(r.Error)
	}
	return l.conn.SetDeadline(time.Time{})
}

func (l *link) close() { _ = l.conn.Close() }

// fileOf returns a copy of a listener's descriptor. The listener's own File method will not do: handing its result to
// a child makes the socket blocking, for every process that shares it.
func fileOf(l syscall.Conn) (*os.File, error) {
	raw, err := l.SyscallConn()
	if err != nil {
		return nil, err
	}
	var dup int
	var dupErr error
	err = raw.Control(func(fd uintptr) { dup, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, dupErr); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(dup), "listener"), nil
}

// inherited wraps an inherited descriptor and sets close-on-exec, so that it does not leak to a child.
func inherited(fd int) *os.File {
	unix.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "listener")
}

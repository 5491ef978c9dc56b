package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/proxy"
	"github.com/crilens/crilens/systemd"
)

// sockets are the listeners that pass from relay to relay. The relay owns the observer's two as well, since a killed
// observer that is stuck in the kernel would keep them from its successor.
type sockets struct {
	proxy, admin *os.File
	// metrics is nil without a metrics address, and while the port is busy.
	metrics *os.File
	// activated means that the proxy's socket is systemd's, and stays when the relay stops.
	activated bool
}

func feedDir(adminSocket string) string { return strings.TrimSuffix(adminSocket, ".sock") + ".feed" }

// openSockets is for a relay that has no predecessor. It leaves the metrics port for later.
func openSockets(cfg *config.Config) (sockets, error) {
	l, err := systemd.Listener()
	if err != nil {
		return sockets{}, err
	}
	s := sockets{activated: l != nil}
	if s.activated {
		err = checkActivated(l.Addr().String(), cfg)
	} else {
		l, err = proxy.Listen(cfg.Listen, upstreams(cfg)...)
	}
	if err != nil {
		return sockets{}, err
	}
	defer l.Close()
	if s.admin, err = listenAdmin(cfg); err != nil {
		return sockets{}, fmt.Errorf("admin socket: %w", err)
	}
	s.proxy, err = fileOf(l)
	return s, err
}

func checkActivated(path string, cfg *config.Config) error {
	if !socket.SameFile(path, cfg.Listen) {
		return fmt.Errorf("listen is %s, but the socket unit listens on %s", cfg.Listen, path)
	}
	return checkLoop(cfg)
}

// checkLoop refuses an endpoint that would send each call back to the relay.
func checkLoop(cfg *config.Config) error {
	for _, upstream := range upstreams(cfg) {
		if socket.SameFile(upstream, cfg.Listen) {
			return fmt.Errorf("the endpoint %s leads back to crilens; name the runtime's own socket", upstream)
		}
	}
	return nil
}

func listenAdmin(cfg *config.Config) (*os.File, error) {
	dir := control.DirFor(cfg.AdminSocket)
	relays, err := dir.Relays(context.Background())
	if err != nil {
		return nil, err
	}
	if other, ok := control.Find(relays, control.Serving); ok {
		return nil, fmt.Errorf("%s belongs to another crilens, process %d", cfg.AdminSocket, other.PID)
	}
	// The directory shows that the socket was a relay's. A process that still holds it is left over from a crash.
	if _, err := os.Stat(string(dir)); err == nil {
		if info, err := os.Lstat(cfg.AdminSocket); err == nil && info.Mode().Type() == fs.ModeSocket {
			_ = os.Remove(cfg.AdminSocket)
		}
	}
	l, err := proxy.Listen(cfg.AdminSocket, upstreams(cfg)...)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	return fileOf(l)
}

// listenMetrics returns nil for an empty address.
func listenMetrics(address string) (*os.File, error) {
	if address == "" {
		return nil, nil
	}
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("metrics: %w", err)
	}
	defer l.Close()
	return fileOf(l.(*net.TCPListener))
}

// listenOwn makes this relay's socket in a directory that it shares with its predecessors, and removes stale sockets.
func listenOwn(dir string) (*net.UnixListener, error) {
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
		return nil, err
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	return proxy.Listen(filepath.Join(dir, strconv.Itoa(os.Getpid())))
}

// close closes this process's descriptors. Other relays keep theirs.
func (s *sockets) close() {
	for _, f := range []*os.File{s.proxy, s.admin, s.metrics} {
		_ = f.Close() // an error for nil, not a panic
	}
}

// unlink removes the socket files. Only a relay with no successor may call it.
func (s *sockets) unlink(cfg *config.Config) {
	_ = os.Remove(cfg.AdminSocket)
	if !s.activated {
		_ = os.Remove(cfg.Listen)
	}
}

func upstreams(cfg *config.Config) []string {
	if cfg.ImageEndpoint == "" || cfg.ImageEndpoint == cfg.RuntimeEndpoint {
		return []string{cfg.RuntimeEndpoint}
	}
	return []string{cfg.RuntimeEndpoint, cfg.ImageEndpoint}
}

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

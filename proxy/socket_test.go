package proxy

import (
	"errors"
	"net"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/net/nettest"
)

func socketPair(t *testing.T) (near, far net.Conn) {
	l, err := Listen(filepath.Join(socketDir(t), "s"))
	must(t, err)
	defer l.Close()
	near, err = net.Dial("unix", l.Addr().String())
	must(t, err)
	far, err = l.Accept()
	must(t, err)
	return newSocket(near).(rawSocket), newSocket(far).(rawSocket)
}

func TestSocketIsAConn(t *testing.T) {
	nettest.TestConn(t, func() (near, far net.Conn, stop func(), err error) {
		near, far = socketPair(t)
		return near, far, func() { _, _ = near.Close(), far.Close() }, nil
	})
}

func TestSocketReportsAPeerThatHasGone(t *testing.T) {
	near, far := socketPair(t)
	defer near.Close()
	must(t, far.Close())
	if n, err := near.Write([]byte("x")); n != 0 || !errors.Is(err, syscall.EPIPE) {
		t.Errorf("wrote %d bytes: %v", n, err)
	}
}

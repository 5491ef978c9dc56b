package proxy

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestSocketIsForItsOwnerAloneWhateverTheUmask(t *testing.T) {
	path := filepath.Join(socketDir(t), "new", "folder", "proxy.sock")
	defer syscall.Umask(syscall.Umask(0))
	l, err := Listen(path)
	must(t, err)
	must(t, l.Close())
	info, err := os.Stat(path) // it outlasts the listener
	must(t, err)
	if info.Mode() != os.ModeSocket|0o600 {
		t.Errorf("the mode is %v", info.Mode())
	}
}

func TestListenReplacesASocketThatNobodyServes(t *testing.T) {
	path := filepath.Join(socketDir(t), "proxy.sock")
	for range 2 {
		l, err := Listen(path)
		must(t, err)
		conn, err := net.Dial("unix", path)
		must(t, err)
		must(t, conn.Close())
		must(t, l.Close())
	}
}

func TestListenRefuses(t *testing.T) {
	t.Chdir(socketDir(t))
	for _, name := range []string{"runtime.sock", "served.sock"} {
		l, err := net.Listen("unix", name)
		must(t, err)
		defer l.Close()
	}
	must(t, os.WriteFile("notes", []byte("keep"), 0o600))
	must(t, os.Mkdir("folder", 0o700))
	must(t, os.Link("runtime.sock", "hard.sock"))
	for link, target := range map[string]string{"alias": ".", "soft.sock": "runtime.sock", "later.sock": "absent.sock", "loop": "loop"} {
		must(t, os.Symlink(target, link))
	}

	const own = "it is the runtime's own socket"
	for _, c := range []struct{ path, upstream, want string }{
		{"runtime.sock", "runtime.sock", own},
		{"alias/runtime.sock", "runtime.sock", own},
		{"soft.sock", "runtime.sock", own},
		{"runtime.sock", "soft.sock", own},
		{"hard.sock", "runtime.sock", own},
		{"absent.sock", "alias/absent.sock", own},
		{"absent.sock", "later.sock", own},
		{"served.sock", "runtime.sock", fmt.Sprintf("already being served, by process %d", os.Getpid())},
		{"notes", "runtime.sock", "is not a socket"},
		{"folder", "runtime.sock", "is not a socket"},
		{"loop", "runtime.sock", "symbolic link"},
		{strings.Repeat("x", maxSocketPath+1), "runtime.sock", "the path has 108 bytes"},
	} {
		before, _ := os.Lstat(c.path)
		l, err := Listen(c.path, "", c.upstream)
		if err == nil {
			_ = l.Close()
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), c.path) {
			t.Errorf("%s in front of %s: got %v, want %q", c.path, c.upstream, err, c.want)
		}
		if after, _ := os.Lstat(c.path); (before != nil || after != nil) && !os.SameFile(before, after) {
			t.Errorf("%s was replaced", c.path)
		}
	}
}

package proc

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestStatAgreesWithProcfs(t *testing.T) {
	fs, err := Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	const line = "7 (a) (b) D 3 8 9 0 -1 2097156 11 12 13 14 15 16 17 18 10 -10 21 0 2300 24 25 18446744073709551615 26 27 140737488347136 " +
		"0 0 0 0 0 0 0 0 0 17 1 0 0 0 0 0 0 0 0 0 0 0 0 0\n"
	if err := os.Mkdir(fs.Path(7, ""), 0o700); err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{"", "7 )(", line[:60], line} {
		if err := os.WriteFile(fs.Path(7, "stat"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, ok := fs.Stat(7); ok != (text == line) {
			t.Errorf("%q gives %+v, %t", text, got, ok)
		}
	}
	p, _ := fs.lib.Proc(7)
	s, err := p.Stat()
	want := Stat{
		PID: 7, Parent: s.PPID, Comm: s.Comm, State: 'D', Threads: s.NumThreads, Start: time.Duration(s.Starttime) * tick,
		Image: s.StartStack, Exiting: true, Kernel: true, MajorFaults: int64(s.MajFlt),
	}
	if got, _ := fs.Stat(7); err != nil || got != want {
		t.Errorf("got %+v, want %+v (%v)", got, want, err)
	}
}

func TestSourceOfAMountIsAFileOnlyIfItIsAPath(t *testing.T) {
	fs, err := Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(os.Mkdir(fs.Path(7, ""), 0o700), os.Symlink("/work", fs.Path(7, "cwd"))); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		number     int
		name, want string
	}{
		{unix.SYS_MOUNT, "10.0.4.7:/srv/export", ""},
		{unix.SYS_MOUNT, "/mnt/data", "/mnt/data"},
		{unix.SYS_STATFS, "data", "/work/data"},
	} {
		if err := os.WriteFile(fs.Path(7, "mem"), []byte("\x00"+c.name+"\x00"), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := fs.File(7, parseSyscall(fmt.Sprint(c.number, " 0x1 0x0 0x0 0x0 0x0 0x0"))); got != c.want {
			t.Errorf("call %d on %s: got %q, want %q", c.number, c.name, got, c.want)
		}
	}
}

package proc

import (
	"os"
	"testing"
	"time"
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

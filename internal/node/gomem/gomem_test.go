package gomem

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

var wanted = NewNames([]string{"near", "far", "neighbour"})

func build(t testing.TB, goCommand string, env []string, flags ...string) string {
	t.Helper()
	exe := filepath.Join(t.TempDir(), "parked")
	cmd := exec.Command(goCommand, slices.Concat([]string{"build", "-ldflags=-s -w", "-o", exe}, flags, []string{"parked.go"})...)
	cmd.Dir, cmd.Env = "testdata", slices.Concat(os.Environ(), []string{"CGO_ENABLED=0", "GO111MODULE=off", "GOROOT=", "GOFLAGS="}, env)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return exe
}

func start(t testing.TB, argv ...string) (pid int) {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	input, err := cmd.StdinPipe()
	if err = errors.Join(err, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = input.Close(); _ = cmd.Wait() })
	return cmd.Process.Pid
}

func open(t testing.TB, path string) *os.File {
	t.Helper()
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return f
}

// eventually gives the program time to park its goroutines.
func eventually(t testing.TB, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		if err := check(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

// checkParked compares what is read with what testdata/parked.go does.
func checkParked(p *Process) error {
	all, err := p.Goroutines()
	if err != nil {
		return err
	}
	in, frames := map[string]Goroutine{}, map[string]Frame{}
	for _, g := range all {
		for _, f := range g.Frames {
			in[f.Function], frames[f.Function] = g, f
		}
	}
	for function, wait := range map[string]string{
		"main.main": "syscall", "main.holds": "sleep", "main.locks": "sync.Mutex.Lock", "main.selects": "select", "main.receives": "chan receive",
	} {
		if got := in[function].Wait; got != wait {
			return fmt.Errorf("%s is in %q, not in %q", function, got, wait)
		}
	}
	parent, child := in["main.selects"], in["main.receives"]
	lock := p.TargetOf(in["main.locks"])
	mentions := p.Search(wanted).Mentions(frames["main.selects"], 2)
	switch {
	case !in["main.reads"].Locked():
		return errors.New("main.reads waits for no lock")
	case child.CreatedBy != "main.selects" || p.goVersion >= 21 && child.Parent != parent.ID:
		return fmt.Errorf("the child is from %s in %d, not from %d", child.CreatedBy, child.Parent, parent.ID)
	case !frames["main.receives"].PointsAt(p.TargetOf(parent)) || len(p.TargetOf(parent).addresses) != 2:
		return fmt.Errorf("the child has none of %x", p.TargetOf(parent))
	case !frames["main.holds"].PointsAt(lock) || frames["main.selects"].PointsAt(lock):
		return errors.New("the lock's holder cannot be told")
	case !slices.Equal(mentions, []Mention{{"near", 1, true}, {"far", 2, true}}):
		return fmt.Errorf("main.selects mentions %v", mentions)
	}
	return nil
}

// CRILENS_OTHER_GO lists the go commands of other releases to try.
func TestReadsAStrippedProgram(t *testing.T) {
	for _, goCommand := range append(filepath.SplitList(os.Getenv("CRILENS_OTHER_GO")), "go") {
		for _, mode := range []string{"exe", "pie"} {
			t.Run(goCommand+" "+mode, func(t *testing.T) {
				pid := start(t, build(t, goCommand, nil, "-buildmode="+mode))
				eventually(t, func() error { return new(Cache).Look(pid, checkParked) })
			})
		}
	}
}

// The emulator keeps its guest's memory at the guest's own addresses.
func TestReadsAnEmulatedARM64Program(t *testing.T) {
	qemu, err := exec.LookPath("qemu-aarch64-static")
	if err != nil {
		t.Skip(err)
	}
	exe := build(t, "go", []string{"GOARCH=arm64"})
	file, memory := open(t, exe), open(t, fmt.Sprintf("/proc/%d/mem", start(t, qemu, exe)))
	eventually(t, func() error { return new(program).look(file, memory, 0, checkParked) })
}

func TestOtherProgramsAreNotGo(t *testing.T) {
	if err := new(Cache).Look(start(t, "cat"), checkParked); !errors.Is(err, ErrNotGo) {
		t.Errorf("got %v", err)
	}
}

func TestAForbiddenReadSaysWhatItTakes(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can become another user")
	}
	pid := start(t, "cat")
	runtime.LockOSThread() // and it ends with the test
	if err := unix.Setfsuid(65534); err != nil {
		t.Fatal(err)
	}
	if err := new(Cache).Look(pid, checkParked); err == nil || !strings.Contains(err.Error(), "CAP_SYS_PTRACE") {
		t.Errorf("got %v", err)
	}
}

func TestAnUnknownLayoutIsRefused(t *testing.T) {
	exe := build(t, "go", nil)
	memory := open(t, fmt.Sprintf("/proc/%d/mem", start(t, exe)))
	var version int
	eventually(t, func() error {
		return new(program).look(open(t, exe), memory, 0, func(p *Process) error { version = p.goVersion; return checkParked(p) })
	})
	file, err := os.ReadFile(exe)
	if err != nil {
		t.Fatal(err)
	}
	for claimed, want := range map[string]string{"go1.23": "not laid out as expected of Go 1.23", "go1.17": "from 1.19 on"} {
		forged := bytes.NewReader(bytes.ReplaceAll(file, fmt.Appendf(nil, "go1.%d", version), []byte(claimed)))
		if err := new(program).look(forged, memory, 0, checkParked); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("as %s: %v", claimed, err)
		}
	}
}

func TestNamesAreFoundOnlyWhole(t *testing.T) {
	const uid = "0a1b2c3d-0000-4000-8000-123456789abc"
	names := NewNames([]string{"", "db", "csi.test", uid})
	for text, want := range map[string][]string{
		"csi.test": {"csi.test"}, "kubernetes.io/csi/csi.test^h": {"csi.test"}, "web_ns_" + uid + "_0": {uid}, "secret/" + uid + "-tls": {uid},
		"other.csi.test": nil, "my-csi.test": nil, "csi.tests": nil, "db": nil, uid[:35]: nil,
	} {
		if got := names.in([]byte(text)); !slices.Equal(got, want) {
			t.Errorf("%s has %q", text, got)
		}
	}
}

// damage spoils chosen reads, of the executable and of the memory alike. A script is records of twelve bytes: which read,
// where in it, and what to put there.
type damage struct {
	script []byte
	reads  int
}

type damaged struct {
	io.ReaderAt
	*damage
}

func (d damaged) ReadAt(buf []byte, at int64) (int, error) {
	n, err := d.ReaderAt.ReadAt(buf, at)
	d.reads++
	for s := d.script; len(s) >= 12 && n > 0; s = s[12:] {
		if every := int(s[0]) | int(s[1]&3)<<8; d.reads%(every+1) == 0 {
			copy(buf[(int(s[2])*4)%n:n], s[4:5+s[3]%8])
		}
	}
	return n, err
}

func FuzzLook(f *testing.F) {
	exe := build(f, "go", nil)
	file, memory := open(f, exe), open(f, fmt.Sprintf("/proc/%d/mem", start(f, exe)))
	eventually(f, func() error { return new(program).look(file, memory, 0, checkParked) })
	for every := byte(1); every < 250; every += 7 {
		f.Add([]byte{every, 0, every / 8, 7, 255, 255, 255, 255, 255, 255, 255, 255})
		f.Add([]byte{every, 0, every % 8, 7, 0, 0, 0, 0, 0, 0, 0, 0})
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		d := &damage{script: script[:min(len(script), 120)]}
		_ = new(program).look(damaged{file, d}, damaged{memory, d}, 0, func(p *Process) error {
			all, err := p.Goroutines()
			search := p.Search(wanted)
			for _, g := range all {
				target := p.TargetOf(g)
				if len(g.Frames) == 0 || len(g.Frames) > maxFrames {
					t.Errorf("a goroutine has %d frames", len(g.Frames))
				}
				for _, frame := range g.Frames {
					frame.PointsAt(target)
					search.Mentions(frame, 2)
				}
			}
			return err
		})
	})
}

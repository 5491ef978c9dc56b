package proc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	statusText = "Name:\tState:\\nx\nState:\tD (disk sleep)\nUid:\t1000\t0\t0\t0\nNSpid:\t4121\t1\nSigPnd:\t0000000000000000\n" +
		"ShdPnd:\t0000000000000100\nSigBlk:\t0000000000000002\nSigIgn:\t0000000000004000\nSigCgt:\t0000000000010000\n" +
		"voluntary_ctxt_switches:\t17\nnonvoluntary_ctxt_switches:\t3\n"
	stackText   = "[<0>] fuse_get_req+0x19d/0x2d0 [fuse]\n[<0>] vfs_statx.isra.0+0x8/0x10\n[<0>] 0xffffffffffffffff\n"
	syscallText = "262 0xffffffffffffff9c 0xc000123000 0x0 0x0 0x0 0x0 0x7ffc 0x40\n"
	locksText   = "1: FLOCK  ADVISORY  WRITE 977 00:1a:42 0 EOF\n1: -> FLOCK  ADVISORY  WRITE 4130 00:1a:42 0 EOF\n" +
		"1:  -> FLOCK  ADVISORY  WRITE 4131 00:1a:42 0 EOF\n2: OFDLCK ADVISORY  READ -1 fe:01:7 0 EOF\n"
	fdinfoText   = "pos:\t0\nflags:\t0100000\nmnt_id:\t29\nino:\t42\nlock:\t1: FLOCK  ADVISORY  WRITE 977 00:1a:42 0 EOF\n"
	pressureText = "some avg10=61.50 avg60=0.16 avg300=0.24 total=3433691\nfull avg10=12.00 avg60=0.00 avg300=0.05 total=1778777\n"
)

func TestStatusHasStateAndSignals(t *testing.T) {
	s, ok := parseStatus(statusText)
	if !ok || s.State != 'D' || s.UIDs != [4]int{1000} || s.InnerPID != 1 || s.Sleeps != 17 || !s.Pending.Has(unix.SIGKILL) ||
		!s.Blocked.Has(unix.SIGINT) || !s.Ignored.Has(unix.SIGTERM) || s.Caught.Has(unix.SIGTERM) {
		t.Errorf("got %+v, %t", s, ok)
	}
}

func TestStackKeepsOnlyFunctions(t *testing.T) {
	if got := parseStack(stackText); !slices.Equal(got, []string{"fuse_get_req", "vfs_statx"}) {
		t.Errorf("got %q", got)
	}
}

func TestThreadOutsideASyscallHasNone(t *testing.T) {
	for _, text := range []string{"", "running\n", "-1 0x7ffc 0x40\n"} {
		if call := parseSyscall(text); call.known {
			t.Errorf("%q gave %+v", text, call)
		}
	}
}

func TestLocksAndTheirDescriptors(t *testing.T) {
	var got []string
	for line := range strings.Lines(locksText) {
		got = append(got, fmt.Sprint(parseLock(line)))
	}
	if want := []string{"{0:26 42} 977 false", "{0:26 42} 4130 true", "{0:26 42} 4131 true", "{254:1 7} -1 false"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
	if file := parseFDInfo(fdinfoText, Mounts{{ID: 29, Device: "0:26"}}); file != (OpenFile{ID: FileID{"0:26", 42}, Locked: true, Reads: true}) {
		t.Errorf("the descriptor is %+v", file)
	}
}

func TestPressure(t *testing.T) {
	if some, full, ok := parsePressure(pressureText); some != 61.5 || full != 12 || !ok {
		t.Errorf("got %v, %v, %t", some, full, ok)
	}
}

func TestContainerIDsUnderEachDriver(t *testing.T) {
	a, b := strings.Repeat("a", 64), strings.Repeat("b", 64)
	for cgroup, want := range map[string][]string{
		"/kubepods/besteffort/pod1/" + a:                                       {a},
		"/kubepods.slice/cri-containerd-" + a + ".scope":                       {a},
		"/kubepods.slice/crio-" + a + ".scope/container":                       {a},
		"/docker-" + b + ".scope/kubelet.slice/cri-containerd-" + a + ".scope": {b, a},
		"/kubepods.slice/crio-conmon-" + a + ".scope":                          nil,
		"/kubepods/pod1/kata_" + a:                                             nil,
		"/system.slice/containerd.service":                                     nil,
	} {
		if got := (Cgroups{Freezer: cgroup, Unified: cgroup}).ContainerIDs(); !slices.Equal(got, want) {
			t.Errorf("%s: got %q", cgroup, got)
		}
	}
}

func TestFrozenByNamesTheOutermostFrozenCgroup(t *testing.T) {
	for flag, control := range map[string]string{"freezer.self_freezing": "freezer.state", "cgroup.freeze": "cgroup.freeze"} {
		root := t.TempDir()
		for dir, value := range map[string]string{"pods": "0", "pods/a": "1", "pods/a/app": "1", "pods/b": "0"} {
			if err := os.MkdirAll(filepath.Join(root, dir), 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(filepath.Join(root, dir, flag), []byte(value+"\n"), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		mount := Mount{Root: "/node", Point: root, Type: "cgroup2"}
		if control == "freezer.state" {
			mount.Type, mount.Controllers = "cgroup", "freezer"
		}
		for cgroup, want := range map[string]string{
			"/node/pods/a/app": root + "/pods/a/" + control, "/node/pods/b": "", "/pods/a": "", "/node/../node/pods/a": "",
		} {
			if got := (Mounts{mount}).Hierarchies().FrozenBy(Cgroups{Freezer: cgroup, Unified: cgroup}); got != want {
				t.Errorf("%s by %s: got %q, want %q", cgroup, flag, got, want)
			}
		}
	}
}

func TestResolveFollowsLinksButNotInAVolume(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(os.Mkdir(dir+"/nfs", 0o755), os.Mkdir(dir+"/disk", 0o755), os.MkdirAll(dir+"/pods/u/volumes", 0o755)); err != nil {
		t.Fatal(err)
	}
	for link, target := range map[string]string{"abs": dir + "/nfs", "rel": "abs/deep", "loop": "loop", "nfs/out": "/", "disk/out": "/", "pods/u/volumes/out": dir + "/nfs"} {
		if err := os.Symlink(target, dir+"/"+link); err != nil {
			t.Fatal(err)
		}
	}
	fs, _ := Open("/proc")
	mounts := Mounts{{Point: "/", Type: "ext4"}, {Point: dir + "/nfs", Type: "nfs4"}, {Point: dir + "/disk", Type: "xfs"}}
	for file, want := range map[string]string{"abs/x": "nfs4", "rel": "nfs4", "nfs/out/etc": "nfs4", "nfs2": "ext4", "loop": "ext4", "disk/out/etc": "xfs", "pods/u/volumes/out": "ext4"} {
		if got := fs.Resolve(os.Getpid(), mounts, dir+"/"+file); got.Type != want {
			t.Errorf("%s is on %+v, want %s", file, got, want)
		}
	}
}

func FuzzStatus(f *testing.F) {
	f.Add(statusText)
	f.Add("Uid:\nNSpid:\t\nState: \n")
	f.Fuzz(func(t *testing.T, text string) {
		if s, ok := parseStatus(text); ok != (s.State != 0) {
			t.Errorf("got %+v, %t", s, ok)
		}
	})
}

func FuzzStack(f *testing.F) {
	f.Add(stackText)
	f.Add(strings.Repeat(stackText, maxFrames))
	f.Fuzz(func(t *testing.T, text string) {
		if frames := parseStack(text); len(frames) > maxFrames || slices.Contains(frames, "") {
			t.Errorf("got %q", frames)
		}
	})
}

func FuzzSyscall(f *testing.F) {
	f.Add(syscallText)
	f.Add("1 2 3 4 5 6")
	f.Fuzz(func(t *testing.T, text string) {
		call := parseSyscall(text)
		a := call.args
		if again := parseSyscall(fmt.Sprintf("%d %#x %#x %#x %#x %#x %#x", call.number, a[0], a[1], a[2], a[3], a[4], a[5])); call.known && again != call {
			t.Errorf("%+v came back as %+v", call, again)
		}
	})
}

func FuzzLocks(f *testing.F) {
	f.Add(locksText)
	f.Add(fdinfoText)
	f.Add("1: -> a b c d")
	f.Fuzz(func(t *testing.T, text string) {
		if file := parseFDInfo(text, nil); file.ID.Device != "" && !file.Locked {
			t.Errorf("device %q is in no mount table", file.ID.Device)
		}
	})
}

func FuzzPressure(f *testing.F) {
	f.Add(pressureText)
	f.Add("some avg10=NaN\nfull avg10=1e9")
	f.Fuzz(func(t *testing.T, text string) {
		some, full, _ := parsePressure(text)
		if percentages := some >= 0 && some <= 100 && full >= 0 && full <= 100; !percentages {
			t.Errorf("got %v and %v", some, full)
		}
	})
}

func TestMountsAreUnescaped(t *testing.T) {
	fs, err := Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	const table = `36 35 0:26 /a\134b /my\040disk ro,nosuid shared:1 - cgroup cgroup rw,freezer`
	if err := errors.Join(os.Mkdir(fs.Path(7, ""), 0o700), os.WriteFile(fs.Path(7, "mountinfo"), []byte(table), 0o600)); err != nil {
		t.Fatal(err)
	}
	want := Mounts{{ID: 36, Device: "0:26", Root: `/a\b`, Point: "/my disk", Type: "cgroup", ReadOnly: true, Controllers: "rw,freezer"}}
	if got := fs.Mounts(7); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
}

func FuzzCgroupStaysInItsMount(f *testing.F) {
	f.Add("/kubepods/pod1")
	f.Add("/../../etc")
	f.Fuzz(func(t *testing.T, cgroup string) {
		if dir := cgroupDir(Mount{Root: "/", Point: "/sys/fs/cgroup"}, cgroup); dir != "" && !Within(dir, "/sys/fs/cgroup") {
			t.Errorf("got %q", dir)
		}
	})
}

func FuzzUnixSocket(f *testing.F) {
	message := make([]byte, replySize)
	message[1] = unix.SOCK_STREAM
	for kind, value := range []string{attrName: "/run/x\x00\x00", attrPeer: "\x01\x00\x00\x01", attrPending: "\x02\x00\x00\x02"} {
		message = binary.NativeEndian.AppendUint16(message, uint16(unix.SizeofRtAttr+len(value)))
		message = append(binary.NativeEndian.AppendUint16(message, uint16(kind)), value...)
		f.Add(message)
		f.Add(message[:len(message)-1])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if s := parseUnixSocket(data); len(s.name)+4*len(s.pending) > len(data) || strings.Contains(s.name, "\x00") {
			t.Errorf("got %+v", s)
		}
	})
}

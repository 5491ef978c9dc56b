package inspect

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/host"
	"github.com/crilens/crilens/internal/node/plugins"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/resources"
	"github.com/crilens/crilens/internal/node/volumes"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// fixture is a node's /proc in a directory. The test's own PID is the runtime's, as the test listens on its socket.
type fixture struct {
	*testing.T
	root string
}

func (f fixture) must(err error) {
	if f.Helper(); err != nil {
		f.Fatal(err)
	}
}

// write makes a file, or for a content such as "-> target" a link.
func (f fixture) write(pid int, name, content string) {
	file := fmt.Sprintf("%s/%d/%s", f.root, pid, name)
	f.must(os.MkdirAll(filepath.Dir(file), 0o700))
	if target, link := strings.CutPrefix(content, "-> "); link {
		f.must(os.Symlink(target, file))
	} else {
		f.must(os.WriteFile(file, []byte(content), 0o600))
	}
}

func (f fixture) process(pid, parent int, name, cgroup string) {
	f.write(pid, "stat", fmt.Sprintf("%d (%s) S %d%s\n", pid, name, parent, strings.Repeat(" 1", 48)))
	f.write(pid, "cgroup", "0::"+cgroup+"\n")
	f.write(pid, "ns/mnt", "-> mnt:[1]")
	f.write(pid, "ns/net", "-> net:[1]")
	f.write(pid, "fd/3", "-> socket:[0]")
	f.write(pid, fmt.Sprintf("task/%d/status", pid), "State:\tS\n")
}

// countOpens returns how often each file and directory was opened during read, by its path below the root.
func (f fixture) countOpens(read func()) map[string]int {
	events, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	f.must(err)
	defer unix.Close(events)
	var dirs []string
	f.must(filepath.WalkDir(f.root, func(dir string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, dir)
		}
		return err
	}))
	watched := map[uint32]string{}
	for _, dir := range append(dirs, filepath.Dir(f.root)) {
		// The kernel folds equal events that follow each other, so it is told to report the closes between them.
		watch, err := unix.InotifyAddWatch(events, dir, unix.IN_OPEN|unix.IN_CLOSE)
		f.must(err)
		watched[uint32(watch)] = dir
	}
	read()

	opens, buffer := map[string]int{}, make([]byte, 1<<20)
	n, err := unix.Read(events, buffer)
	f.must(err)
	for rest, order := buffer[:n], binary.NativeEndian; len(rest) > 0; {
		end := unix.SizeofInotifyEvent + order.Uint32(rest[12:])
		// The opening of a directory is also reported to its own watch, without a name.
		if name := unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end]); name != "" && order.Uint32(rest[4:])&unix.IN_OPEN != 0 {
			file, _ := filepath.Rel(f.root, filepath.Join(watched[order.Uint32(rest)], name))
			opens[file]++
		}
		rest = rest[end:]
	}
	return opens
}

func TestInspectionReadsEachThingOnce(t *testing.T) {
	const pods = 40
	runtime := os.Getpid()
	kubelet := runtime + 1
	dir, err := os.MkdirTemp("", "node") // short enough for a socket
	f := fixture{t, dir + "/proc"}
	f.must(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	listener, err := net.Listen("unix", dir+"/runtime.sock")
	f.must(err)
	defer listener.Close()
	f.must(os.WriteFile(dir+"/providers.yaml", []byte("providers: [{name: login, matchImages: [reg.io]}]"), 0o600))

	node := evidence.Node{
		Kubelet: evidence.Kubelet{PID: kubelet, RootDir: "/k", ProviderConfig: dir + "/providers.yaml"},
		Runtime: evidence.Runtime{Socket: dir + "/runtime.sock", Listed: time.Now(), Pods: map[string]*evidence.RuntimePod{}},
	}
	var steps []evidence.Snapshot
	mounts := "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
	for i := range pods {
		uid, id, pid := fmt.Sprint("pod-", i), fmt.Sprintf("%064d", i), kubelet+1+i
		volume := "/k/pods/" + uid + "/volumes/kubernetes.io~nfs/data"
		f.process(pid, 1, "app", "/kubepods/"+id)
		f.write(pid, "cwd", "-> "+volume)
		f.write(kubelet, "root"+volume+"/file", "")
		mounts += "2 1 0:9 / " + volume + " rw - nfs server:/ rw\n"
		node.Runtime.Pods[uid] = &evidence.RuntimePod{Containers: []evidence.Container{{ID: id, State: evidence.Exited}}}
		steps = append(steps,
			evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{UID: uid}, Step: step.VolumeTeardown, Deleting: true}},
			evidence.Snapshot{Subject: evidence.Subject{Pod: evidence.PodRef{UID: uid}, Step: step.CreateContainer, Image: "reg.io/app"}})
	}
	for pid, name := range map[int]string{runtime: "containerd", kubelet: "kubelet"} {
		f.process(pid, 1, name, "/system.slice")
		f.write(pid, "mountinfo", mounts)
	}

	procFS, err := proc.Open(f.root)
	f.must(err)
	r := NewRunner(procFS, func(string, time.Duration, bool) {},
		Stage{time.Minute, []Named{{"nri", &plugins.NRI{Endpoint: node.Runtime.Socket}}, {"credential-providers", &plugins.Credentials{}}}},
		Stage{time.Minute, []Named{{"processes", host.New(t.Context())}, {"volumes", volumes.New(t.Context())}, {"limits", &resources.Limits{}}}})
	defer r.Close()
	in := evidence.Inspection{Node: new(node), Steps: steps}
	opens := f.countOpens(func() {
		// On a busy machine the collectors leave reads behind.
		for r.Run(t.Context(), &in); len(r.Blocked()) > 0; {
			time.Sleep(10 * time.Millisecond)
		}
	})

	kinds := map[string]int{}
	for file, count := range opens {
		if kinds[filepath.Base(file)]++; count > 1 {
			t.Errorf("%s was read %d times", file, count)
		}
	}
	for kind, want := range map[string]int{".": 1, "stat": pods + 2} {
		if kinds[kind] != want {
			t.Errorf("%q was read in %d places, want %d", kind, kinds[kind], want)
		}
	}
	if kinds["cgroup"] == 0 || kinds["mountinfo"] == 0 || kinds["fd"] == 0 {
		t.Errorf("it read no cgroups, no mounts or no descriptors: %v", kinds)
	}

	for range 10 { // a busy machine may need several inspections to find the runtime
		if in.Node.Host.Runtime.PID == 0 {
			r.Run(t.Context(), &in)
		}
	}
	if idle := f.countOpens(func() { r.Run(t.Context(), &evidence.Inspection{Node: new(node)}) }); idle["."] != 0 {
		t.Errorf("an idle node cost %d passes over /proc", idle["."])
	}
}

package host

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/waitfor"
)

// The test binary plays the runtime, and under other names its children.
func TestMain(m *testing.M) {
	switch os.Getenv("PLAY") {
	case "":
		// Otherwise a real containerd on this machine would be preferred.
		if err := os.WriteFile("/proc/self/comm", []byte("containerd"), 0); err != nil {
			panic(err)
		}
		goleak.VerifyTestMain(m)
	case "client":
		conn, err := net.Dial(os.Args[1], os.Args[2])
		if err != nil {
			panic(err)
		}
		_, _ = io.Copy(io.Discard, conn)
	case "poller":
		fd, _ := unix.Open(os.Args[1], unix.O_RDONLY, 0)
		runtime.LockOSThread()
		for unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) != nil {
			_ = unix.Nanosleep(&unix.Timespec{Sec: 1}, nil)
		}
	case "parent":
		child := exec.Command(os.Getenv("CHILD"), strings.Fields(os.Getenv("CHILD_ARGS"))...)
		child.Env = append(os.Environ(), "PLAY=idler")
		_ = child.Run()
	default:
		time.Sleep(time.Hour)
	}
}

type fakeNode struct {
	testing.TB
	dir       string
	collector *Collector
	node      evidence.Node
}

func newFakeNode(t testing.TB) *fakeNode {
	dir, err := os.MkdirTemp("", "probe") // short enough for a socket
	if err != nil {
		t.Fatal(err)
	}
	n := &fakeNode{TB: t, dir: dir, collector: New(t.Context())}
	t.Cleanup(func() { os.RemoveAll(dir) })
	n.node.Runtime.Socket = n.listen("unix", dir+"/runtime.sock")
	return n
}

// listen never accepts, as a daemon that hangs.
func (n *fakeNode) listen(network, address string) string {
	listener, err := net.Listen(network, address)
	if err != nil {
		n.Fatal(err)
	}
	n.Cleanup(func() { listener.Close() })
	return listener.Addr().String()
}

func (n *fakeNode) program(name string) string {
	self, err := os.Executable()
	if err == nil {
		err = os.Symlink(self, filepath.Join(n.dir, name))
	}
	if err != nil {
		n.Fatal(err)
	}
	return filepath.Join(n.dir, name)
}

func (n *fakeNode) write(name, content string) string {
	if err := os.WriteFile(filepath.Join(n.dir, name), []byte(content), 0o600); err != nil {
		n.Fatal(err)
	}
	return filepath.Join(n.dir, name)
}

func (n *fakeNode) start(cmd *exec.Cmd, env ...string) int {
	cmd.Dir, cmd.Env, cmd.SysProcAttr = n.dir, append(os.Environ(), env...), &unix.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		n.Fatal(err)
	}
	n.Cleanup(func() {
		_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL)
		_ = cmd.Wait()
	})
	return cmd.Process.Pid
}

func cniEnv(pod string) []string {
	return []string{"CNI_COMMAND=ADD", "CNI_ARGS=K8S_POD_UID=" + pod + ";K8S_POD_NAME=x", "TOKEN=s3cret"}
}

func (n *fakeNode) inspect(pods ...string) []evidence.Host {
	ctx, cancel := context.WithTimeout(n.Context(), 10*time.Second)
	defer cancel()
	return n.gather(ctx, pods...)
}

func (n *fakeNode) gather(ctx context.Context, pods ...string) (hosts []evidence.Host) {
	n.node.Now = time.Now()
	in := evidence.Inspection{Node: &n.node, Steps: make([]evidence.Snapshot, len(pods))}
	for i, uid := range pods {
		in.Steps[i].Pod.UID = uid
	}
	fs, _ := proc.Open("/proc")
	add, _ := n.collector.Gather(ctx, fs.View(), in)
	add(&in)
	for _, s := range in.Steps {
		hosts = append(hosts, s.Host)
	}
	return hosts
}

func (n *fakeNode) await(pod string, satisfied func(evidence.Host) bool) evidence.Host {
	n.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(300 * time.Millisecond) {
		h := n.inspect(pod)[0]
		if text := fmt.Sprintf("%+v", h); strings.Contains(text, "s3cret") {
			n.Fatalf("the evidence has a secret: %s", text)
		}
		if satisfied(h) {
			return h
		} else if time.Now().After(deadline) {
			n.Fatalf("the evidence stays at %+v", h)
		}
	}
}

// awaitChain waits until the pod's first process has a path with these hops after it, each as its kind and its name.
func (n *fakeNode) awaitChain(pod string, want ...string) {
	n.Helper()
	n.await(pod, func(h evidence.Host) bool {
		var got []string
		for _, p := range h.Processes[:min(1, len(h.Processes))] {
			for _, hop := range h.Waits.Follow(nil, waitfor.Edge{To: p.Key}) {
				got = append(got, strings.TrimSpace(fmt.Sprint(hop.To.Kind, " ", hop.Name, " ", hop.State)))
			}
		}
		return len(got) > len(want) && slices.Equal(got[1:len(want)+1], want)
	})
}

const self = "process containerd"

func TestPluginsAreSeenToWaitForALock(t *testing.T) {
	n := newFakeNode(t)
	file := n.write("xtables.lock", "")
	lock, err := os.Open(file)
	if err != nil || unix.Flock(int(lock.Fd()), unix.LOCK_EX) != nil {
		t.Fatal("cannot take the lock", err)
	}
	defer lock.Close()
	n.start(exec.Command("sh", "-c", "flock "+file+" echo s3cret; true"), cniEnv("queues")...)
	n.start(exec.Command(n.program("iptables"), file), append(cniEnv("polls"), "PLAY=poller")...)

	n.awaitChain("queues", "process flock", "lock "+file, self)
	n.awaitChain("polls", "lock "+file, self)
}

func TestPluginsAreSeenToWaitForADaemon(t *testing.T) {
	n := newFakeNode(t)
	plugin, agent, server := n.program("thin"), n.listen("unix", n.dir+"/agent.sock"), n.listen("tcp", "127.0.0.1:0")
	n.start(exec.Command(plugin, "unix", agent), append(cniEnv("unix"), "PLAY=client")...)
	n.start(exec.Command(plugin, "tcp", server), append(cniEnv("tcp"), "PLAY=client")...)

	n.awaitChain("unix", "socket "+agent, self)
	n.awaitChain("tcp", "socket "+server, self)
}

func TestWaitIsFollowedThroughAShellsLockAndAPipe(t *testing.T) {
	n := newFakeNode(t)
	lock, fifo := n.dir+"/lock", n.dir+"/fifo"
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	// The flock that took the lock is gone, and the job in the background is no part of the wait.
	n.start(exec.Command("sh", "-c", "exec 9>lock; flock 9; tail -f /dev/null 9>&- & cat fifo; true"))
	writer := n.start(exec.Command("sh", "-c", "exec sleep 600 >fifo"))
	n.start(exec.Command("sh", "-c", "until ! flock -n lock true; do sleep 0.1; done; exec flock lock true"), cniEnv("web")...)
	n.awaitChain("web", "lock "+lock, "process sh", "process cat", "pipe "+fifo, "process sleep")

	if err := unix.Kill(writer, unix.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	n.awaitChain("web", "lock "+lock, "process sh", "process cat", "pipe "+fifo, "process sleep "+string(waitfor.Stopped))
}

func TestCycleOfLocksIsADeadlock(t *testing.T) {
	n := newFakeNode(t)
	n.start(exec.Command("flock", "a", "sh", "-c", "until [ -e b ]; do sleep 0.1; done; sleep 0.5; exec flock b true"), cniEnv("web")...)
	n.start(exec.Command("flock", "b", "sh", "-c", "until [ -e a ]; do sleep 0.1; done; sleep 0.5; exec flock a true"))
	n.awaitChain("web", "process flock", "lock "+n.dir+"/b", "process flock", "process flock", "lock "+n.dir+"/a", "process flock "+string(waitfor.Deadlocked))
}

func TestOrphanCountsOnlyWhileTheRuntimeReadsItsOutput(t *testing.T) {
	n := newFakeNode(t)
	n.start(exec.Command("sh", "-c", "sleep 600 &"), cniEnv("daemon")...)
	holder := exec.Command("sh", "-c", "sleep 600 &")
	holder.Stdout = &strings.Builder{}
	n.start(holder, cniEnv("holder")...)
	n.await("holder", func(h evidence.Host) bool { return len(h.Processes) == 1 && h.Processes[0].Orphan })
	n.await("daemon", func(h evidence.Host) bool { return len(h.Processes) == 0 })
}

func TestInspectionThatRunsOutOfTimeBlamesNoProcessThatHasEnded(t *testing.T) {
	n := newFakeNode(t)
	cut := exec.Command("sh", "-c", "sleep 600; true")
	n.start(cut, cniEnv("cut")...)
	n.start(exec.Command("sh", "-c", "sleep 600; true"), cniEnv("hangs")...)
	for _, pod := range []string{"cut", "hangs"} {
		n.await(pod, func(h evidence.Host) bool { return len(h.Processes) == 2 })
	}
	n.inspect("cut", "hangs")
	if err := cut.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	_ = cut.Wait() // it reports the signal

	late, cancel := context.WithCancel(t.Context())
	cancel()
	hosts := n.gather(late, "cut", "hangs")
	if len(hosts[0].Processes) != 0 || len(hosts[1].Processes) != 2 {
		t.Errorf("the plugin that ended has %+v, and the one that hangs %+v", hosts[0].Processes, hosts[1].Processes)
	}
}

func TestConmonAndCrunAreRecognised(t *testing.T) {
	n := newFakeNode(t)
	n.write("config.json", `{"annotations": {"io.kubernetes.pod.uid": "web"}}`)
	crun := n.program("crun")
	conmon := n.start(exec.Command(n.program("conmon"), "-b", n.dir, "-c", someID), "PLAY=parent", "CHILD="+crun, "CHILD_ARGS=create "+someID)
	n.start(exec.Command(crun, "start", someID), "PLAY=idler")
	n.await("web", func(h evidence.Host) bool {
		var seen []string
		for _, p := range h.Processes {
			seen = append(seen, fmt.Sprint(p.Depth, " ", p.Name, " ", p.Role, " ", p.Verb))
		}
		return slices.Equal(seen, []string{"0 conmon shim ", "1 crun OCI runtime create", "0 crun OCI runtime start"})
	})
	if err := unix.Kill(conmon, unix.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	n.await("web", func(h evidence.Host) bool { return len(h.Shims) == 1 && h.Shims[0].Process.Stopped })
}

// An exec's conmon is a child of CRI-O, and so is found before the container's, whose parent is PID 1.
func TestProcessOfAnExecIsNeverTheMainOne(t *testing.T) {
	conmon := func(pid int, forExec bool) root {
		child := &process{Stat: proc.Stat{PID: pid + 1}, id: &identity{container: someID}}
		return root{role: evidence.AsShim, process: &process{
			Stat: proc.Stat{PID: pid}, id: &identity{name: "conmon", shimID: someID, forExec: forExec}, children: []*process{child},
		}}
	}
	ins := &inspection{roots: map[string][]root{"web": {conmon(20, true), conmon(10, false)}}}
	members, _ := ins.members(t.Context(), "web")
	for _, m := range members {
		if m.evidence.Main != (m.PID == 11) {
			t.Errorf("process %d is %+v", m.PID, m.evidence)
		}
	}
	n := newFakeNode(t)
	pid := n.start(exec.Command(n.program("conmon"), "-c", someID, "-e"), "PLAY=idler")
	view := proc.Node.View()
	if stat, _ := view.Stat(pid); !readIdentity(view, stat, readScope(view, os.Getpid()), true).forExec {
		t.Error("conmon -e is taken for a container's")
	}
}

func TestSpoolShowsWhichLayersAreOpen(t *testing.T) {
	dir, err := os.MkdirTemp(t.TempDir(), "storage")
	if err != nil {
		t.Fatal(err)
	}
	for name, flag := range map[string]int{"1": -1, "2": os.O_RDONLY, "3": os.O_WRONLY} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("layer"), 0o600); err != nil {
			t.Fatal(err)
		} else if flag >= 0 {
			file, err := os.OpenFile(filepath.Join(dir, name), flag, 0)
			if err != nil {
				t.Fatal(err)
			}
			defer file.Close()
		}
	}
	got := scanSpools(proc.Node.View(), os.Getpid(), filepath.Dir(dir)+"/storage*")
	if want := []evidence.Layer{{Done: 5}, {Done: 5, Unpacking: true}, {Done: 5, Held: true}}; len(got) != 1 || !slices.Equal(got[0].Layers, want) {
		t.Errorf("got %+v", got)
	}
}

func TestSilentShimHasOneQuestionOutstanding(t *testing.T) {
	n := newFakeNode(t)
	n.write("config.json", `{"annotations": {"io.kubernetes.cri.sandbox-uid": "web"}}`)
	n.write("address", "unix://"+n.listen("unix", n.dir+"/shim.sock"))
	n.start(exec.Command(n.program("containerd-shim-runc-v2"), "-id", someID), "PLAY=idler")
	// A question that was asked anew at each inspection would never grow this old.
	n.await("web", func(h evidence.Host) bool {
		return len(h.Shims) == 1 && h.Shims[0].Unanswered == "Connect" && h.Shims[0].Silent > 2*time.Second
	})
}

func TestInspectionWithNoTimeKeepsEarlierEvidence(t *testing.T) {
	n := newFakeNode(t)
	pid := n.start(exec.Command("sleep", "600"), cniEnv("web")...)
	n.await("web", func(h evidence.Host) bool { return len(h.Processes) == 1 })
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	hosts := n.gather(ctx, "web")
	if p := hosts[0].Processes; len(p) != 1 || p[0].PID != pid {
		t.Errorf("got %+v", p)
	}
}

func TestInspectionWithNoTimeDoesNotBlameItsRights(t *testing.T) {
	n := newFakeNode(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	n.gather(ctx, "web")
	if why := n.node.Host.Blind; !strings.Contains(why, "not found in time") {
		t.Errorf("got %q", why)
	}
}

func BenchmarkInspection(b *testing.B) {
	for _, size := range []int{0, 110, 1100} {
		b.Run(fmt.Sprint(size, "_stuck_pods"), func(b *testing.B) {
			n := newFakeNode(b)
			pods := make([]string, size)
			for i := range pods {
				pods[i] = fmt.Sprint("pod-", i)
				n.start(exec.Command("sleep", "600"), cniEnv(pods[i])...)
			}
			time.Sleep(settledAfter)
			n.inspect(pods...)
			b.ReportAllocs()
			for b.Loop() {
				n.inspect(pods...)
			}
		})
	}
}

package supervisor

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/crilens/crilens/internal/relay/control"
)

func TestRapidSwapsLoseNoCall(t *testing.T) {
	r := newRig(t).start()
	const swaps = 25
	finish, began := r.load(), time.Now()
	for range swaps {
		r.swap()
	}
	t.Logf("%d swaps in %.0fs, with %d calls", swaps, time.Since(began).Seconds(), finish())
	r.eventually("only the first process and the last relay are left", func() bool { return len(r.processes("run")) == 2 })
	r.observer(0)
}

func TestNewConfigReplacesOnlyTheObserver(t *testing.T) {
	r := newRig(t).start()
	defer r.load()()
	old := r.observer(0)
	r.configure("runtime", "budgets: {PullImage: 9m}")
	if reply, err := r.reload(false); err != nil || reply.Successor != 0 || r.relay() != r.first.Process.Pid {
		t.Fatalf("got %+v, %v", reply, err)
	}
	old = r.observer(old)
	r.must(r.first.Process.Signal(syscall.SIGHUP))
	r.observer(old)
}

func TestNewEndpointReplacesTheRelay(t *testing.T) {
	r := newRig(t).start()
	defer r.load()()
	r.configure("other", "")
	r.refuses("nothing serves the new endpoint")
	r.must(os.Symlink(r.path("proxy.sock"), r.path("loop")))
	r.configure("loop", "")
	r.refuses("leads back to crilens")

	r.serveRuntime("other")
	r.configure("other", "")
	_, err := r.reload(false)
	r.must(err)
	r.eventually("calls reach the other runtime", func() bool { return r.runtimeName() == "other" })
}

func TestFailedReloadChangesNothing(t *testing.T) {
	r := newRig(t).start()
	defer r.load()()
	observer := r.observer(0)

	r.configure("runtime", "budgts: {}")
	r.refuses("budgts")
	r.newBinary()
	r.refuses("budgts")

	r.configure("runtime", "")
	r.must(os.Remove(r.path("crilens")))
	r.refuses("the binary is missing")
	for content, reason := range map[string]string{"\x7fELF cut short": "exec format error", "#!/bin/sh\nexit 0\n": "ended before it was ready"} {
		r.must(os.WriteFile(r.path("crilens"), []byte(content), 0o755))
		r.refuses(reason)
	}
	if r.relay() != r.first.Process.Pid || r.observer(0) != observer {
		t.Error("a process was replaced")
	}
	r.newBinary()
	r.swap()
}

func TestOldRelayFinishesItsCalls(t *testing.T) {
	r := newRig(t).start()
	second := r.swap()
	r.eventually("the first relay has drained", func() bool {
		relays, _ := r.controls().Relays(t.Context())
		return len(relays) == 1
	})
	held := r.hang()
	r.swap()
	r.newBinary()
	r.refuses("ExecSync")

	r.newBinary()
	if reply, err := r.reload(false); err != nil || reply.Successor != 0 {
		t.Errorf("a config reload during the drain gave %+v, %v", reply, err)
	}
	r.newBinary()
	if reply, err := r.reload(true); err != nil || reply.Successor == 0 {
		t.Errorf("a forced swap gave %+v, %v", reply, err)
	}
	close(r.runtime.release)
	r.must(<-held)
	r.eventually("the old relay has ended", func() bool { return !slices.Contains(r.processes("run"), second) })
}

func TestReleaseIgnoresWhatIsOnDisk(t *testing.T) {
	r := newRig(t).start()
	defer r.load()()
	r.configure("runtime", "broken")
	r.must(os.Remove(r.path("crilens")))
	if reply, err := r.controls().Do(t.Context(), control.Request{Op: control.Release}); err != nil || reply.Successor != r.relay() {
		t.Errorf("got %+v, %v", reply, err)
	}
}

func TestStopLeavesNothingBehind(t *testing.T) {
	r := newRig(t).start()
	held := r.hang()
	r.swap()
	// The process that was started by hand stands for its successors.
	r.must(r.first.Process.Signal(syscall.SIGTERM))
	if r.runtimeName() != "runtime" {
		t.Error("no call is served while the stop waits for a slow one")
	}
	<-r.exited
	if <-held == nil || !r.first.ProcessState.Success() {
		t.Errorf("the held call succeeded, or the exit was %v", r.first.ProcessState)
	}
	r.eventually("no process is left", func() bool { return len(r.processes("run"))+len(r.processes("observe")) == 0 })
	if _, err := os.Lstat(r.path("proxy.sock")); err == nil {
		t.Error("the socket is still there")
	}
}

func TestRestartAfterACrashWhileAnOlderRelayDrains(t *testing.T) {
	r := newRig(t).start()
	held := r.hang()
	second := r.swap()
	r.observer(0)
	r.must(syscall.Kill(second, syscall.SIGKILL))
	r.eventually("its observer has died with it", func() bool { return len(r.processes("observe")) == 0 })
	r.eventually("nobody listens", func() bool {
		conn, err := net.Dial("unix", r.path("proxy.sock"))
		return err != nil || conn.Close() != nil
	})
	r.start().runtimeName()
	close(r.runtime.release)
	r.must(<-held)
}

func TestSecondRunIsRefused(t *testing.T) {
	r := newRig(t).start()
	for flag, reason := range map[string]string{"--listen": "belongs to another crilens", "--admin-socket": "already being served"} {
		second := r.command()
		second.Args = append(second.Args, flag, r.path("other.sock"))
		if out, err := second.CombinedOutput(); err == nil || !strings.Contains(string(out), reason) {
			t.Errorf("with another %s: %v: %s", flag, err, out)
		}
	}
	r.runtimeName()
	r.observer(0)
}

func TestDeadOrFrozenObserverIsReplaced(t *testing.T) {
	r := newRig(t).start()
	defer r.load()()
	// The replacement gets the config in force, not the one on disk.
	r.configure("runtime", "broken")
	pid := r.observer(0)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		r.must(syscall.Kill(pid, signal))
		pid = r.observer(pid)
	}
}

func TestBusyMetricsPortIsTakenOnceFree(t *testing.T) {
	r := newRig(t)
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	r.configure("runtime", "metricsAddress: "+busy.Addr().String())
	r.start().runtimeName()
	r.must(busy.Close())
	scraped := func() bool {
		response, err := http.Get("http://" + busy.Addr().String() + "/metrics")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	}
	r.eventually("metrics are served", scraped)
	r.swap()
	r.eventually("the successor serves them", scraped)
}

func TestBlockedOrClosedLogStopsNothing(t *testing.T) {
	r := newRig(t)
	reader, writer, err := os.Pipe()
	r.must(err)
	defer writer.Close()
	r.must(writer.SetWriteDeadline(time.Now().Add(100 * time.Millisecond)))
	_, _ = writer.Write(bytes.Repeat([]byte("x"), 1<<20))
	defer r.startLogging(writer).load()()
	for range 2 {
		pid := r.observer(0)
		r.must(syscall.Kill(pid, syscall.SIGKILL))
		r.observer(pid)
		r.swap()
		_ = reader.Close()
	}
}

func TestHeartbeatCountsTicksNotTime(t *testing.T) {
	h, longAgo := heartbeat{left: startingTicks}, time.Unix(1, 0)
	for range startingTicks - 1 {
		if !h.alive(time.Time{}) {
			t.Fatal("gave up on an observer that is starting")
		}
	}
	for range silentTicks {
		if !h.alive(longAgo) {
			t.Fatal("gave up early, as a relay that was frozen would by the clock")
		}
	}
	if h.alive(longAgo) {
		t.Error("never gave up")
	}
}

// Under systemd nothing else would end the successor, and it would keep the next start from its sockets.
func TestStopDuringASwapEndsTheSuccessorToo(t *testing.T) {
	r := newRig(t)
	notify, err := net.ListenPacket("unixgram", r.path("notify"))
	r.must(err)
	defer notify.Close()
	go func() { _, _ = io.Copy(io.Discard, notify.(*net.UnixConn)) }()
	t.Setenv("NOTIFY_SOCKET", r.path("notify"))
	r.start()

	// The new binary has the old relay stopped before it starts.
	r.must(os.Mkdir(r.path("real"), 0o700))
	r.must(os.Rename(r.path("crilens"), r.path("real/crilens")))
	script := fmt.Sprintf("#!/bin/bash\nkill -TERM %d\nexec -a \"$0\" %s \"$@\"\n", r.first.Process.Pid, r.path("real/crilens"))
	r.must(os.WriteFile(r.path("crilens"), []byte(script), 0o755))
	_, err = r.reload(false)
	r.must(err)
	r.eventually("no process is left", func() bool { return len(r.processes("run"))+len(r.processes("observe")) == 0 })
}

func TestOnlyTheRelayGoesAheadForAProcessor(t *testing.T) {
	// nice(1) shows what a child of this process starts with, and whether it may go lower.
	nice := func(args ...string) int {
		out, _ := exec.Command("nice", args...).Output()
		n, _ := strconv.Atoi(strings.TrimSpace(string(out)))
		return n
	}
	inherited := nice()
	wantRelay := inherited
	if inherited == 0 {
		wantRelay = nice("-n", strconv.Itoa(relayNice), "nice")
	}
	r := newRig(t).start()
	for pid, want := range map[int]int{r.relay(): wantRelay, r.observer(0): inherited} {
		threads, err := procfs.AllThreads(pid)
		r.must(err)
		for _, thread := range threads {
			if stat, err := thread.Stat(); err == nil && stat.Nice != want {
				t.Errorf("a thread of process %d has the nice value %d, want %d", pid, stat.Nice, want)
			}
		}
	}
}

package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/control"
)

// builds has two copies of the real binary, since a reload tells binaries apart by their inodes.
var builds [2]string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "crilens-build")
	if err != nil {
		panic(err)
	}
	builds = [2]string{dir + "/a", dir + "/b"}
	build := exec.Command("sh", "-c", `CGO_ENABLED=0 go build -o "$0" ../../../cmd/crilens && cp "$0" "$1"`, builds[0], builds[1])
	status := 1
	if out, err := build.CombinedOutput(); err != nil {
		fmt.Printf("building crilens: %v\n%s", err, out)
	} else {
		status = m.Run()
	}
	_ = os.RemoveAll(dir)
	os.Exit(status)
}

// scriptedRuntime answers Version with its name, and holds each ExecSync until it is released.
type scriptedRuntime struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	name          string
	held, release chan struct{}
}

func (r *scriptedRuntime) Version(context.Context, *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{RuntimeName: r.name}, nil
}

func (r *scriptedRuntime) ExecSync(ctx context.Context, _ *runtimeapi.ExecSyncRequest) (*runtimeapi.ExecSyncResponse, error) {
	r.held <- struct{}{}
	select {
	case <-r.release:
	case <-ctx.Done():
	}
	return &runtimeapi.ExecSyncResponse{}, ctx.Err()
}

// rig is "crilens run" in a directory of its own, without systemd.
type rig struct {
	*testing.T
	dir     string
	runtime *scriptedRuntime
	first   *exec.Cmd
	exited  chan struct{}
	build   int
	client  runtimeapi.RuntimeServiceClient
}

func newRig(t *testing.T) *rig {
	dir, err := os.MkdirTemp("", "rig") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{T: t, dir: dir}
	t.Cleanup(func() {
		for _, pid := range append(r.processes("run"), r.processes("observe")...) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		if log, _ := os.ReadFile(dir + "/log"); t.Failed() {
			t.Logf("log:\n%s", log[max(0, len(log)-4000):])
		}
		_ = os.RemoveAll(dir)
	})
	r.runtime = r.serveRuntime("runtime")
	r.configure("runtime", "")
	r.newBinary()
	r.client = r.dial()
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) path(name string) string { return filepath.Join(r.dir, name) }

func (r *rig) serveRuntime(name string) *scriptedRuntime {
	l, err := net.Listen("unix", r.path(name))
	r.must(err)
	runtime := &scriptedRuntime{name: name, held: make(chan struct{}, 8), release: make(chan struct{})}
	server := grpc.NewServer()
	runtimeapi.RegisterRuntimeServiceServer(server, runtime)
	go func() { _ = server.Serve(l) }()
	r.Cleanup(server.Stop)
	return runtime
}

// configure names a kubeconfig that does not exist, so that the observer borrows none from a kubelet of the host.
func (r *rig) configure(runtime, more string) {
	r.must(os.WriteFile(r.path("config.yaml"), fmt.Appendf(nil, "listen: %s\nadminSocket: %s\nruntimeEndpoint: %s\nkubeconfig: %s\n%s",
		r.path("proxy.sock"), r.path("admin.sock"), r.path(runtime), r.path("absent"), more), 0o600))
}

func (r *rig) newBinary() {
	r.build ^= 1
	_ = os.Remove(r.path("crilens"))
	r.must(os.Symlink(builds[r.build], r.path("crilens")))
}

func (r *rig) command() *exec.Cmd {
	cmd := exec.Command(r.path("crilens"), "run", "--config", r.path("config.yaml"))
	cmd.Env = append(os.Environ(), "CRILENS_HISTORY_DIR="+r.path("history"))
	return cmd
}

func (r *rig) start() *rig {
	log, err := os.OpenFile(r.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	r.must(err)
	defer log.Close()
	return r.startLogging(log)
}

func (r *rig) startLogging(log *os.File) *rig {
	first, exited := r.command(), make(chan struct{})
	first.Stderr = log
	r.must(first.Start())
	go func() { _ = first.Wait(); close(exited) }()
	r.first, r.exited = first, exited
	r.eventually("the relay serves", func() bool { return r.relay() == first.Process.Pid })
	r.observer(0)
	return r
}

func (r *rig) dial() runtimeapi.RuntimeServiceClient {
	conn, err := grpc.NewClient("unix://"+r.path("proxy.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	r.must(err)
	r.Cleanup(func() { _ = conn.Close() })
	return runtimeapi.NewRuntimeServiceClient(conn)
}

func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("waited a minute until %s", what)
		}
	}
}

func (r *rig) controls() control.Dir { return control.DirFor(r.path("admin.sock")) }

func (r *rig) relay() int {
	relays, _ := r.controls().Relays(r.Context())
	relay, _ := control.Find(relays, control.Serving)
	return relay.PID
}

// observer waits until there is just one observer, other than old, and it answers.
func (r *rig) observer(old int) (pid int) {
	r.Helper()
	r.eventually("one new observer answers", func() bool {
		pids := r.processes("observe")
		if len(pids) != 1 || pids[0] == old {
			return false
		}
		pid = pids[0]
		_, err := admin.NewClient(r.path("admin.sock")).Health(r.Context())
		return err == nil
	})
	return pid
}

// processes finds this rig's own by the path in their first argument.
func (r *rig) processes(verb string) (pids []int) {
	all, _ := procfs.AllProcs()
	for _, p := range all {
		if name, _ := p.Comm(); name != "crilens" && name != "exe" {
			continue
		}
		if argv, _ := p.CmdLine(); len(argv) > 1 && argv[0] == r.path("crilens") && argv[1] == verb {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func (r *rig) reload(force bool) (control.Reply, error) {
	return r.controls().Do(r.Context(), control.Request{Op: control.Reload, Force: force})
}

func (r *rig) swap() int {
	r.Helper()
	r.newBinary()
	reply, err := r.reload(false)
	if err != nil || reply.Successor == 0 {
		r.Fatalf("a new binary gave %+v, %v", reply, err)
	}
	return reply.Successor
}

func (r *rig) refuses(reason string) {
	r.Helper()
	if _, err := r.reload(false); err == nil || !strings.Contains(err.Error(), reason) {
		r.Errorf("the reload gave %v; want a refusal with %q", err, reason)
	}
}

func (r *rig) runtimeName() string {
	r.Helper()
	version, err := r.client.Version(r.Context(), &runtimeapi.VersionRequest{})
	r.must(err)
	return version.RuntimeName
}

// hang starts a call that stays in the runtime, and returns its outcome to come.
func (r *rig) hang() <-chan error {
	outcome, client := make(chan error, 1), r.dial()
	go func() {
		_, err := client.ExecSync(r.Context(), &runtimeapi.ExecSyncRequest{ContainerId: "c"})
		outcome <- err
	}()
	<-r.runtime.held
	return outcome
}

// load keeps calling, on two connections as the kubelet has, until the function that it returns is called.
func (r *rig) load() (finish func() (calls int64)) {
	var callers sync.WaitGroup
	var done atomic.Bool
	var calls atomic.Int64
	clients := [2]runtimeapi.RuntimeServiceClient{r.dial(), r.dial()}
	failures := make([]error, 4)
	for i := range failures {
		callers.Go(func() {
			for failures[i] == nil && !done.Load() {
				_, failures[i] = clients[i%2].Version(context.Background(), &runtimeapi.VersionRequest{})
				calls.Add(1)
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	return func() int64 {
		r.Helper()
		done.Store(true)
		callers.Wait()
		if err := errors.Join(failures...); err != nil || calls.Load() == 0 {
			r.Errorf("after %d calls: %v", calls.Load(), err)
		}
		return calls.Load()
	}
}

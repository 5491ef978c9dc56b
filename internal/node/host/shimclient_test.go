package host

import (
	"context"
	"net"
	"os"
	"path"
	"strings"
	"testing"

	taskv2 "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/crilens/crilens/internal/pod/evidence"
)

const (
	bootstrap = `{"version":3,"address":"unix:///run/containerd/s/ab","protocol":"ttrpc"}`
	// A pod's annotations reach the spec beside the runtime's own.
	spec = `{"process":{"env":["TOKEN=x"]},"annotations":{"io.kubernetes.pod.uid":"by-crio",` +
		`"io.kubernetes.cri.sandbox-log-directory":"/var/log/pods/shop_web-0_by-containerd"}}`
)

func TestReadEndpoint(t *testing.T) {
	for _, c := range []struct {
		file, content string
		want          shimEndpoint
		failure       string
	}{
		{"bootstrap.json", bootstrap, shimEndpoint{"/run/containerd/s/ab", 3}, ""},
		{"address", "unix:///run/containerd/s/cd", shimEndpoint{"/run/containerd/s/cd", 2}, ""},
		{"log", "", shimEndpoint{}, "has not written"},
		{"bootstrap.json", `{"version":3,`, shimEndpoint{}, "malformed"},
		{"bootstrap.json", strings.Replace(bootstrap, "ttrpc", "grpc", 1), shimEndpoint{}, `speaks "grpc"`},
		{"bootstrap.json", strings.Replace(bootstrap, ":3", ":4", 1), shimEndpoint{}, "version 4"},
		{"address", "vsock://3:1024", shimEndpoint{}, "not a unix socket"},
		{"address", strings.Repeat("/", maxBundleFile+1), shimEndpoint{}, "larger than"},
	} {
		bundle := t.TempDir()
		if err := os.WriteFile(path.Join(bundle, c.file), []byte(c.content), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := readEndpoint(bundle)
		if got != c.want || (err == nil) != (c.failure == "") || err != nil && !strings.Contains(err.Error(), c.failure) {
			t.Errorf("%s %.80q: got %+v, %v", c.file, c.content, got, err)
		}
	}
}

func TestPodUIDBelievesOnlyTheMakersKeys(t *testing.T) {
	for by, want := range map[string]string{"containerd-shim-runc-v2": "by-containerd", "conmon": "by-crio"} {
		if got := parsePodUID([]byte(spec), evidence.ShimNamed(by)); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

// oldShim speaks only version 2, and panics on any call that is not a question.
type oldShim struct{ taskv2.TTRPCTaskService }

func (oldShim) Connect(context.Context, *taskv2.ConnectRequest) (*taskv2.ConnectResponse, error) {
	return &taskv2.ConnectResponse{}, nil
}

func (oldShim) State(_ context.Context, r *taskv2.StateRequest) (*taskv2.StateResponse, error) {
	if r.ID != "app" {
		return nil, status.Error(codes.NotFound, "container not created")
	}
	return &taskv2.StateResponse{Status: task.Status_STOPPED, Pid: 7}, nil
}

func TestShimThatOutlivedAnUpgradeIsAskedInItsOwnVersion(t *testing.T) {
	socket := path.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server, err := ttrpc.NewServer()
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	taskv2.RegisterTTRPCTaskService(server, oldShim{})
	go func() { _ = server.Serve(t.Context(), listener) }()

	got, err := new(question).ask(t.Context(), shimEndpoint{socket, 3}, "app", []string{"other", "app"}, nil)
	if err != nil || got.Version != 2 || len(got.Tasks) != 1 || got.Tasks[0] != (evidence.Task{ID: "app", State: "stopped", PID: 7, Since: got.Tasks[0].Since}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzBundle(f *testing.F) {
	for _, seed := range []string{bootstrap, spec, "unix:///s", "{", `{"annotations":null}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if at, err := parseEndpoint(data); err == nil && (!path.IsAbs(at.Socket) || at.Version < 2 || at.Version > 3) {
			t.Errorf("accepted %+v", at)
		}
		if uid := parsePodUID(data, evidence.Profiles[0].Shim) + parsePodUID(data, evidence.Profiles[1].Shim); uid != "" && !strings.Contains(string(data), "{") {
			t.Errorf("found %q in what is no spec", uid)
		}
	})
}

package cri

import (
	"context"
	"net"
	"os"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// hungNetwork is a runtime whose Status never returns.
type hungNetwork struct {
	api.UnimplementedRuntimeServiceServer
	listErr  error
	statuses atomic.Int32
}

func (*hungNetwork) Version(context.Context, *api.VersionRequest) (*api.VersionResponse, error) {
	return &api.VersionResponse{}, nil
}

func (*hungNetwork) ListPodSandbox(context.Context, *api.ListPodSandboxRequest) (*api.ListPodSandboxResponse, error) {
	return &api.ListPodSandboxResponse{}, nil
}

func (h *hungNetwork) ListContainers(context.Context, *api.ListContainersRequest) (*api.ListContainersResponse, error) {
	return &api.ListContainersResponse{}, h.listErr
}

func (h *hungNetwork) Status(ctx context.Context, _ *api.StatusRequest) (*api.StatusResponse, error) {
	h.statuses.Add(1)
	<-ctx.Done()
	return nil, ctx.Err()
}

func probe(t *testing.T, runtime *hungNetwork) (*Collector, *grpc.Server) {
	dir, err := os.MkdirTemp("", "cri") // short enough for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	l, err := net.Listen("unix", dir+"/sock")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	api.RegisterRuntimeServiceServer(server, runtime)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	p := New(dir + "/sock")
	t.Cleanup(p.Close)
	return p, server
}

func gather(t *testing.T, p *Collector) evidence.Runtime {
	in := evidence.Inspection{Node: &evidence.Node{}}
	add, err := p.Gather(t.Context(), nil, in)
	if add(&in); (err == nil) != in.Node.ListedAnew() {
		t.Errorf("the error is %v for %+v", err, in.Node.Runtime)
	}
	return in.Node.Runtime
}

func TestHungStatusIsAskedOnceAndHoldsUpNoList(t *testing.T) {
	runtime := &hungNetwork{}
	p, _ := probe(t, runtime)
	p.network.gap = 0
	for i := 0; i < 4 || runtime.statuses.Load() == 0; i++ {
		if got := gather(t, p); got.Listed.IsZero() {
			t.Fatalf("got %+v", got)
		}
	}
	if n := runtime.statuses.Load(); n != 1 {
		t.Errorf("%d are outstanding", n)
	}
}

func TestFailingListIsToldFromAnAbsentRuntime(t *testing.T) {
	p, server := probe(t, &hungNetwork{listErr: status.Error(codes.ResourceExhausted, "too large")})
	if got := gather(t, p); got.Down != "too large" || !got.Refuses {
		t.Errorf("got %+v", got)
	}
	server.Stop()
	if got := gather(t, p); got.Down == "" || got.Refuses {
		t.Errorf("got %+v", got)
	}
}

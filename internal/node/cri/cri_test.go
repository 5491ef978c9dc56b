package cri

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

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

func probe(t *testing.T, runtime api.RuntimeServiceServer) (*Collector, *grpc.Server) {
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

// signalling gives a container's ID as its stop signal, in the way of containerd or, if verbose, of CRI-O.
type signalling struct{ hungNetwork }

func (*signalling) ContainerStatus(ctx context.Context, req *api.ContainerStatusRequest) (*api.ContainerStatusResponse, error) {
	if req.GetContainerId() == "unanswered" {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	if signal, reported := api.Signal_value["SIGNAL_"+req.GetContainerId()]; reported && !req.GetVerbose() {
		return &api.ContainerStatusResponse{Status: &api.ContainerStatus{StopSignal: api.Signal(signal)}}, nil
	}
	info := fmt.Sprintf(`{"runtimeSpec": {"annotations": {"org.opencontainers.image.stopSignal": %q}}}`, req.GetContainerId())
	return &api.ContainerStatusResponse{Info: map[string]string{"info": info}}, nil
}

func TestOnlyAStopSignalThatIsKnownCountsAsSigterm(t *testing.T) {
	for runtime, want := range map[string]map[string]bool{
		"containerd": {"RUNTIME_DEFAULT": false, "SIGTERM": false, "SIGQUIT": true},
		"cri-o":      {"": false, "15": false, "term": false, "SIGTERM": false, "SIGQUIT": true, "3": true},
		"slow":       {"unanswered": true},
	} {
		p, _ := probe(t, &signalling{})
		pod := &evidence.RuntimePod{}
		for id := range want {
			pod.Containers = append(pod.Containers, evidence.Container{ID: id, State: evidence.Running})
		}
		p.latest = evidence.Runtime{Name: runtime, Pods: map[string]*evidence.RuntimePod{"web": pod}}
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		if got := p.otherSignals(ctx, []evidence.Snapshot{{Subject: evidence.Subject{Pod: evidence.PodRef{UID: "web"}, Deleting: true}}}); !maps.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", runtime, got, want)
		}
	}
}

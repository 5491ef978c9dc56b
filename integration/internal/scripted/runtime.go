package scripted

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// scriptHeader carries the number of a call's script. crilens passes it on unread, as it does any header.
const scriptHeader = "script"

// A Script is what the runtime does on a call, before it carries it out. An error becomes the call's.
type Script func(ctx context.Context) error

// Runtime keeps sandboxes and containers as entries of a table, and runs nothing.
type Runtime struct {
	cri.UnimplementedRuntimeServiceServer
	cri.UnimplementedImageServiceServer

	// Looks counts the observer's looks, each of which begins by asking for the version.
	Looks atomic.Int64

	askedAboutImage atomic.Bool

	serial  atomic.Int64
	scripts sync.Map

	mu         sync.Mutex
	sandboxes  map[string]*cri.PodSandbox // an entry is replaced, never changed
	containers map[string]*cri.Container
}

// With returns a context whose calls follow the script, until it ends.
func (r *Runtime) With(ctx context.Context, script Script) context.Context {
	key := fmt.Sprint(r.serial.Add(1))
	r.scripts.Store(key, script)
	context.AfterFunc(ctx, func() { r.scripts.Delete(key) })
	return metadata.AppendToOutgoingContext(ctx, scriptHeader, key)
}

func (r *Runtime) follow(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	for _, key := range metadata.ValueFromIncomingContext(ctx, scriptHeader) {
		if script, ok := r.scripts.Load(key); ok {
			if err := script.(Script)(ctx); err != nil {
				return nil, err
			}
		}
	}
	return handler(ctx, request)
}

// Fail is a script that fails with this text.
func Fail(text string) Script {
	return func(context.Context) error { return status.Error(codes.Unknown, text) }
}

// A Gate holds calls until it is opened.
type Gate struct {
	// Held counts the calls that have come to it.
	Held atomic.Int64
	open chan struct{}
}

// NewGate returns a closed gate.
func NewGate() *Gate { return &Gate{open: make(chan struct{})} }

// Open lets all calls go on.
func (g *Gate) Open() { close(g.open) }

// Hold is a Script.
func (g *Gate) Hold(ctx context.Context) error {
	g.Held.Add(1)
	select {
	case <-g.open:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// HoldInCNI is a script that has a child process, started as a CNI plugin for the pod is, for as long as it holds.
func (g *Gate) HoldInCNI(p *Pod) Script {
	return func(ctx context.Context) error {
		plugin := exec.Command("sleep", "86400")
		plugin.Env = []string{"CNI_COMMAND=ADD", "CNI_ARGS=K8S_POD_UID=" + string(p.UID)}
		if err := plugin.Start(); err != nil {
			return err
		}
		defer func() { _, _ = plugin.Process.Kill(), plugin.Wait() }()
		return g.Hold(ctx)
	}
}

func (r *Runtime) newID() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, r.serial.Add(1))))
}

func (r *Runtime) Version(context.Context, *cri.VersionRequest) (*cri.VersionResponse, error) {
	r.Looks.Add(1)
	return &cri.VersionResponse{RuntimeName: "scripted", RuntimeVersion: "1"}, nil
}

func (r *Runtime) RunPodSandbox(_ context.Context, request *cri.RunPodSandboxRequest) (*cri.RunPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	id, config := r.newID(), request.Config
	r.sandboxes[id] = &cri.PodSandbox{
		Id: id, Metadata: config.Metadata, Labels: config.Labels, Annotations: config.Annotations, CreatedAt: time.Now().UnixNano(),
	}
	return &cri.RunPodSandboxResponse{PodSandboxId: id}, nil
}

func (r *Runtime) StopPodSandbox(_ context.Context, request *cri.StopPodSandboxRequest) (*cri.StopPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.sandboxes[request.PodSandboxId]; s != nil {
		r.sandboxes[s.Id] = &cri.PodSandbox{
			Id: s.Id, Metadata: s.Metadata, Labels: s.Labels, Annotations: s.Annotations, CreatedAt: s.CreatedAt,
			State: cri.PodSandboxState_SANDBOX_NOTREADY,
		}
	}
	return &cri.StopPodSandboxResponse{}, nil
}

func (r *Runtime) RemovePodSandbox(_ context.Context, request *cri.RemovePodSandboxRequest) (*cri.RemovePodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.sandboxes, request.PodSandboxId)
	return &cri.RemovePodSandboxResponse{}, nil
}

func (r *Runtime) CreateContainer(_ context.Context, request *cri.CreateContainerRequest) (*cri.CreateContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	id := r.newID()
	r.containers[id] = &cri.Container{
		Id: id, PodSandboxId: request.PodSandboxId, Metadata: request.Config.Metadata, Labels: request.Config.Labels, CreatedAt: time.Now().UnixNano(),
	}
	return &cri.CreateContainerResponse{ContainerId: id}, nil
}

func (r *Runtime) setState(id string, state cri.ContainerState) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	c := r.containers[id]
	if c == nil {
		return status.Error(codes.NotFound, "no such container")
	}
	r.containers[id] = &cri.Container{Id: id, PodSandboxId: c.PodSandboxId, Metadata: c.Metadata, Labels: c.Labels, CreatedAt: c.CreatedAt, State: state}
	return nil
}

func (r *Runtime) StartContainer(_ context.Context, request *cri.StartContainerRequest) (*cri.StartContainerResponse, error) {
	return &cri.StartContainerResponse{}, r.setState(request.ContainerId, cri.ContainerState_CONTAINER_RUNNING)
}

func (r *Runtime) StopContainer(_ context.Context, request *cri.StopContainerRequest) (*cri.StopContainerResponse, error) {
	return &cri.StopContainerResponse{}, r.setState(request.ContainerId, cri.ContainerState_CONTAINER_EXITED)
}

func (r *Runtime) RemoveContainer(_ context.Context, request *cri.RemoveContainerRequest) (*cri.RemoveContainerResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.containers, request.ContainerId)
	return &cri.RemoveContainerResponse{}, nil
}

func (*Runtime) ContainerStatus(context.Context, *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	return &cri.ContainerStatusResponse{}, nil
}

func (*Runtime) ExecSync(context.Context, *cri.ExecSyncRequest) (*cri.ExecSyncResponse, error) {
	return &cri.ExecSyncResponse{}, nil
}

func (r *Runtime) ImageStatus(context.Context, *cri.ImageStatusRequest) (*cri.ImageStatusResponse, error) {
	r.askedAboutImage.Store(true)
	return &cri.ImageStatusResponse{Image: &cri.Image{}}, nil
}

func (*Runtime) PullImage(context.Context, *cri.PullImageRequest) (*cri.PullImageResponse, error) {
	return &cri.PullImageResponse{}, nil
}

func (r *Runtime) ListPodSandbox(context.Context, *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &cri.ListPodSandboxResponse{Items: slices.Collect(maps.Values(r.sandboxes))}, nil
}

func (r *Runtime) ListContainers(context.Context, *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &cri.ListContainersResponse{Containers: slices.Collect(maps.Values(r.containers))}, nil
}

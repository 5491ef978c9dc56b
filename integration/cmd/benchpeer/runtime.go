package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"strconv"
	"sync"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// runtime does no work but to encode its answers, so a proxy's share of a call is larger than with a real one.
type runtime struct {
	cri.UnimplementedRuntimeServiceServer

	mu         sync.Mutex
	containers []*cri.Container
}

func serveRuntime(l net.Listener, _ string) error {
	server := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(server, &runtime{})
	return server.Serve(l)
}

func (*runtime) Version(context.Context, *cri.VersionRequest) (*cri.VersionResponse, error) {
	return &cri.VersionResponse{}, nil
}

func (*runtime) Status(context.Context, *cri.StatusRequest) (*cri.StatusResponse, error) {
	return &cri.StatusResponse{}, nil
}

func (*runtime) ListPodSandbox(context.Context, *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	return &cri.ListPodSandboxResponse{}, nil
}

// ListContainers takes the filter's ID as the number of containers to list.
func (r *runtime) ListContainers(_ context.Context, request *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	count, _ := strconv.Atoi(request.GetFilter().GetId())
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(r.containers) < count {
		r.containers = append(r.containers, container(len(r.containers)))
	}
	return &cri.ListContainersResponse{Containers: r.containers[:count]}, nil
}

// container has the labels and annotations that the kubelet sets. Three make a pod.
func container(i int) *cri.Container {
	id := func(kind string, n int) string { return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, kind, n))) }
	name, image := fmt.Sprint("app-", i%3), "sha256:"+id("image", i%20)
	return &cri.Container{
		Id: id("container", i), PodSandboxId: id("sandbox", i/3), Metadata: &cri.ContainerMetadata{Name: name},
		Image: &cri.ImageSpec{Image: image, UserSpecifiedImage: "registry.example/shop/web:1.2.3"}, ImageRef: image, ImageId: image,
		State: cri.ContainerState_CONTAINER_RUNNING, CreatedAt: 1_700_000_000_000_000_000,
		Labels: map[string]string{
			"io.kubernetes.container.name": name, "io.kubernetes.pod.name": fmt.Sprint("web-7d4b9c8f6d-", i/3),
			"io.kubernetes.pod.namespace": "shop", "io.kubernetes.pod.uid": id("pod", i/3)[:36],
		},
		Annotations: map[string]string{
			"io.kubernetes.container.hash": id("hash", i)[:8], "io.kubernetes.container.restartCount": "0",
			"io.kubernetes.container.terminationMessagePath":   "/dev/termination-log",
			"io.kubernetes.container.terminationMessagePolicy": "File", "io.kubernetes.pod.terminationGracePeriod": "30",
		},
	}
}

package lab

import (
	"context"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// CRI is a client of both services.
type CRI struct {
	runtimeapi.RuntimeServiceClient
	runtimeapi.ImageServiceClient
}

func newCRI(conn *grpc.ClientConn) CRI {
	return CRI{runtimeapi.NewRuntimeServiceClient(conn), runtimeapi.NewImageServiceClient(conn)}
}

// DialCRI returns a client with a new connection to a socket of the node, such as ProxySocket.
func (n *Node) DialCRI(socket string) CRI {
	n.t.Helper()
	conn := n.dialGRPC(socket)
	n.t.Cleanup(func() { _ = conn.Close() })
	return newCRI(conn)
}

func (n *Node) dialGRPC(socket string) *grpc.ClientConn {
	n.t.Helper()
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return n.Machine.Dial(ctx, "unix", socket) }),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1, MaxDelay: 100 * time.Millisecond},
			MinConnectTimeout: Patience,
		}))
	n.check(err, "making a CRI client")
	return conn
}

// Sandboxes lists the pod's sandboxes in the runtime. It goes by name, so it serves for static pods too.
func (n *Node) Sandboxes(pod *corev1.Pod) []*runtimeapi.PodSandbox {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	list, err := n.CRI.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{
		Filter: &runtimeapi.PodSandboxFilter{LabelSelector: podLabels(pod)},
	})
	n.check(err, "listing sandboxes")
	return list.Items
}

// Containers lists the pod's containers in the runtime.
func (n *Node) Containers(pod *corev1.Pod) []*runtimeapi.Container {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	list, err := n.CRI.ListContainers(ctx, &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{LabelSelector: podLabels(pod)},
	})
	n.check(err, "listing containers")
	return list.Containers
}

// WaitContainer waits until the runtime has the pod's container running, whatever the API server says, and returns its ID.
func (n *Node) WaitContainer(pod *corev1.Pod, name string) (id string) {
	n.t.Helper()
	n.Eventually("container "+name+" of "+pod.Name+" runs", func() error {
		for _, container := range n.Containers(pod) {
			if container.Metadata.Name == name && container.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
				id = container.Id
				return nil
			}
		}
		return errors.New("the runtime has no such running container")
	})
	return id
}

func podLabels(pod *corev1.Pod) map[string]string {
	return map[string]string{"io.kubernetes.pod.namespace": pod.Namespace, "io.kubernetes.pod.name": pod.Name}
}

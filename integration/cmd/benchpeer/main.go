// Benchpeer is one process of make bench: the runtime, or a proxy that crilens is compared with.
package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/siderolabs/grpc-proxy/proxy"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// maxMessage is the limit of the kubelet and of containerd.
const maxMessage = 16 << 20

var roles = map[string]func(l net.Listener, upstream string) error{
	"runtime": serveRuntime, "copy": copyBytes, "grpc-proxy": serveGRPCProxy, "decode": serveDecoder,
}

func main() {
	if len(os.Args) != 4 || roles[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: benchpeer runtime|copy|grpc-proxy|decode SOCKET UPSTREAM")
		os.Exit(2)
	}
	l, err := net.Listen("unix", os.Args[2])
	if err == nil {
		err = roles[os.Args[1]](l, os.Args[3])
	}
	fmt.Fprintln(os.Stderr, "benchpeer:", err)
	os.Exit(1)
}

// copyBytes is the floor: it knows nothing of calls.
func copyBytes(l net.Listener, upstream string) error {
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from) // the caller sees its call fail
		_ = to.Close()
	}
	for {
		caller, err := l.Accept()
		if err != nil {
			return err
		}
		runtime, err := net.Dial("unix", upstream)
		if err != nil {
			return err
		}
		go pipe(runtime, caller)
		go pipe(caller, runtime)
	}
}

func dial(upstream string, options ...grpc.CallOption) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+upstream, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(append(options, grpc.MaxCallRecvMsgSize(maxMessage))...))
}

// serveGRPCProxy is siderolabs/grpc-proxy as a transparent proxy, with one connection for all calls.
func serveGRPCProxy(l net.Listener, upstream string) error {
	conn, err := dial(upstream, grpc.ForceCodecV2(proxy.Codec()))
	if err != nil {
		return err
	}
	backends := []proxy.Backend{&proxy.SingleBackend{GetConn: func(ctx context.Context) (context.Context, *grpc.ClientConn, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		return metadata.NewOutgoingContext(ctx, md), conn, nil
	}}}
	director := func(context.Context, string) (proxy.Mode, []proxy.Backend, error) {
		return proxy.One2One, backends, nil
	}
	return grpc.NewServer(grpc.ForceServerCodecV2(proxy.Codec()), grpc.UnknownServiceHandler(proxy.TransparentHandler(director))).Serve(l)
}

// decoder is a proxy made of the generated server and client, which decodes each message and encodes it again.
type decoder struct {
	cri.UnimplementedRuntimeServiceServer
	runtime cri.RuntimeServiceClient
}

func serveDecoder(l net.Listener, upstream string) error {
	conn, err := dial(upstream)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(server, decoder{runtime: cri.NewRuntimeServiceClient(conn)})
	return server.Serve(l)
}

func (d decoder) Version(ctx context.Context, request *cri.VersionRequest) (*cri.VersionResponse, error) {
	return d.runtime.Version(ctx, request)
}

func (d decoder) ListContainers(ctx context.Context, request *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	return d.runtime.ListContainers(ctx, request)
}

package cri

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/safetext"
)

// Version makes the call without which a kubelet does not start.
func Version(ctx context.Context, socket string) (name, version string, err error) {
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return "", "", err
	}
	defer conn.Close()
	reply, err := api.NewRuntimeServiceClient(conn).Version(ctx, &api.VersionRequest{})
	return safetext.Name(reply.GetRuntimeName()), safetext.Name(reply.GetRuntimeVersion()), err
}

// Reachable reports whether anything serves the socket.
func Reachable(socket string) error {
	conn, err := net.DialTimeout("unix", socket, time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}

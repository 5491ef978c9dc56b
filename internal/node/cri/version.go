package cri

import (
	"context"
	"time"

	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/text/safetext"
)

// Version makes the call without which a kubelet does not start.
func Version(ctx context.Context, endpoint string) (name, version string, err error) {
	conn, err := socket.GRPC(endpoint, 20*time.Second, maxReply)
	if err != nil {
		return "", "", err
	}
	defer conn.Close()
	reply, err := api.NewRuntimeServiceClient(conn).Version(ctx, &api.VersionRequest{})
	return safetext.Name(reply.GetRuntimeName()), safetext.Name(reply.GetRuntimeVersion()), err
}

// Reachable reports whether anything serves the socket.
func Reachable(endpoint string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_, err := socket.Listener(ctx, endpoint)
	return err
}

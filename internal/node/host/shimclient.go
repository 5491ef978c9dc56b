package host

import (
	"context"
	"strings"

	taskv2 "github.com/containerd/containerd/api/runtime/task/v2"
	taskv3 "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// shimClient is a connection to one containerd shim. Its calls change nothing, and wait for as long as their context lets them.
type shimClient struct {
	rpc     *ttrpc.Client
	version int
}

// dialShim connects to a shim. The kernel accepts for it, so success says nothing about its health.
func dialShim(ctx context.Context, at shimEndpoint) (*shimClient, error) {
	conn, err := socket.Dial(ctx, at.Socket)
	if err != nil {
		return nil, err
	}
	return &shimClient{rpc: ttrpc.NewClient(conn), version: at.Version}, nil
}

// Close ends the connection.
func (c *shimClient) Close() { _ = c.rpc.Close() }

// Ping makes the call that takes no task's lock, and returns the version of the task API that answered. That can be
// older than the bundle says, as shims outlive an upgrade of containerd.
func (c *shimClient) Ping(ctx context.Context, id string) (version int, err error) {
	if c.version == 3 {
		_, err = taskv3.NewTTRPCTaskClient(c.rpc).Connect(ctx, &taskv3.ConnectRequest{ID: id})
		if status.Code(err) != codes.Unimplemented {
			return c.version, err
		}
		c.version = 2
	}
	_, err = taskv2.NewTTRPCTaskClient(c.rpc).Connect(ctx, &taskv2.ConnectRequest{ID: id})
	return c.version, err
}

// Task asks for a container's state, which waits for any runc command on it. It reports false if the shim has no
// such task.
func (c *shimClient) Task(ctx context.Context, id string) (evidence.Task, bool, error) {
	var (
		reply interface {
			GetStatus() task.Status
			GetPid() uint32
		}
		err error
	)
	if c.version == 3 {
		reply, err = taskv3.NewTTRPCTaskClient(c.rpc).State(ctx, &taskv3.StateRequest{ID: id})
	} else {
		reply, err = taskv2.NewTTRPCTaskClient(c.rpc).State(ctx, &taskv2.StateRequest{ID: id})
	}
	if status.Code(err) == codes.NotFound {
		return evidence.Task{}, false, nil
	} else if err != nil {
		return evidence.Task{}, false, err
	}
	return evidence.Task{ID: id, State: strings.ToLower(reply.GetStatus().String()), PID: int(reply.GetPid())}, true, nil
}

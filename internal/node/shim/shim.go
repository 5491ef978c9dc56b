// Package shim asks a containerd shim how its tasks are, with calls that change nothing.
package shim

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
)

// Task is a shim's view of one container.
type Task struct {
	ID    string
	State string // "created", "running", "stopped", "paused", "pausing" or "unknown"
	PID   int
}

// Client is a connection to one shim. Its calls wait for as long as their context lets them.
type Client struct {
	rpc     *ttrpc.Client
	version int
}

// Dial connects to a shim. The kernel accepts for it, so success says nothing about its health.
func Dial(ctx context.Context, at Endpoint) (*Client, error) {
	conn, err := socket.Dial(ctx, at.Socket)
	if err != nil {
		return nil, err
	}
	return &Client{rpc: ttrpc.NewClient(conn), version: at.Version}, nil
}

// Close ends the connection.
func (c *Client) Close() { _ = c.rpc.Close() }

// Ping makes the call that takes no task's lock, and returns the version of the task API that answered. That can be
// older than the bundle says, as shims outlive an upgrade of containerd.
func (c *Client) Ping(ctx context.Context, id string) (version int, err error) {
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
func (c *Client) Task(ctx context.Context, id string) (Task, bool, error) {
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
		return Task{}, false, nil
	} else if err != nil {
		return Task{}, false, err
	}
	return Task{ID: id, State: strings.ToLower(reply.GetStatus().String()), PID: int(reply.GetPid())}, true, nil
}

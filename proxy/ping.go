package proxy

import (
	"context"
	"fmt"
	"os"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
)

// pingMethod is the one method that a relay answers by itself. The reply is its PID in decimal.
const pingMethod = "/crilens.v1.Relay/Ping"

// Ping proves that a relay serves the socket, without involving the runtime, and returns its PID.
func Ping(ctx context.Context, socket string) (pid int, err error) {
	relay := newUpstream(socket)
	defer relay.close()
	var reply message
	if err := relay.conn.Invoke(ctx, pingMethod, &message{}, &reply); err != nil {
		return 0, fmt.Errorf("no relay answers on %s: %w", socket, err)
	}
	defer reply.Free()
	if pid, err = strconv.Atoi(string(reply.Materialize())); err != nil {
		return 0, fmt.Errorf("what answers on %s is not a relay", socket)
	}
	return pid, nil
}

func answerPing(caller grpc.ServerStream) error {
	return caller.SendMsg(&message{mem.BufferSlice{mem.SliceBuffer(strconv.Itoa(os.Getpid()))}})
}

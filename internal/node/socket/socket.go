// Package socket connects the collectors to unix sockets. An endpoint is a path, with or without "unix://".
package socket

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
)

// Path returns the endpoint's file.
func Path(endpoint string) string { return strings.TrimPrefix(endpoint, "unix://") }

// Dial connects to the endpoint. The kernel accepts for the listener, even if that process is stopped.
func Dial(ctx context.Context, endpoint string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "unix", Path(endpoint))
}

// GRPC returns a client that connects at its first call, and again soon after the server is back. Its calls fail once
// a server has left the handshake unanswered for connectLimit.
func GRPC(endpoint string, connectLimit time.Duration, maxReply int) *grpc.ClientConn {
	const redial = 250 * time.Millisecond
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return Dial(ctx, endpoint) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: redial, Multiplier: 1, MaxDelay: redial},
			MinConnectTimeout: connectLimit,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReply), grpc.ForceCodec(codec{})),
	)
	if err != nil {
		panic(err) // It checks only the target and the kinds of option, which never change.
	}
	return conn
}

// codec does without gRPC's pool of buffers, which clears and keeps a whole mebibyte for each message over 32 KiB, such
// as a list of containers.
type codec struct{}

func (codec) Name() string { return "" } // so that the content type stays application/grpc

func (codec) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }

func (codec) Unmarshal(data []byte, v any) error { return proto.Unmarshal(data, v.(proto.Message)) }

// SameFile reports whether both paths lead to one existing file.
func SameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// Canonical resolves the links among the directories of path, such as /var/run, as far as they exist.
func Canonical(path string) string {
	dir, name := filepath.Split(filepath.Clean(path))
	if dir == "" || name == "" {
		return path
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		return filepath.Join(resolved, name)
	}
	return filepath.Join(Canonical(dir), name)
}

// Listener returns the process that listens on the endpoint, as PeerPID does. It sends nothing, and the kernel answers
// even if that process is stopped.
func Listener(ctx context.Context, endpoint string) (pid int, err error) {
	conn, err := Dial(ctx, endpoint)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	return PeerPID(conn), nil
}

// PeerPID returns the process at the other end of a unix socket. It is zero for any other connection, and for a peer in
// a PID namespace that cannot be seen from here.
func PeerPID(conn net.Conn) (pid int) {
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		return 0
	}
	if raw, err := unixConn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed connection has no peer
			if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(cred.Pid)
			}
		})
	}
	return pid
}

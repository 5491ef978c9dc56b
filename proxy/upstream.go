package proxy

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
)

// authority is what gRPC clients send over a unix socket unless told otherwise.
const authority = "localhost"

// redial is the longest pause between attempts to reach a runtime. gRPC's default would add seconds to each outage.
const redial = 250 * time.Millisecond

// handshakeLimit is how long a call waits for a runtime that is back to take the connection. It is busy when it starts.
const handshakeLimit = 5 * time.Second

// upstream is the connection to one socket.
type upstream struct {
	path string
	conn *grpc.ClientConn
}

func newUpstream(path string) *upstream {
	u := &upstream{path: path}
	var err error
	u.conn, err = grpc.NewClient("passthrough:///"+authority,
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return u.dial(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: redial / 5, Multiplier: 2, MaxDelay: redial},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{}), grpc.MaxCallRecvMsgSize(maxMessage)),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithReadBufferSize(ioBuffer),
		grpc.WithWriteBufferSize(ioBuffer),
		grpc.WithDisableServiceConfig(),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithUserAgent("crilens"),
	)
	if err != nil {
		panic(err) // It checks only the target and the kinds of option, which never change.
	}
	return u
}

func (u *upstream) dial(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", u.path)
	if err != nil {
		return nil, err
	}
	return newSocket(conn), nil
}

// ready returns the connection. If that is down although the runtime is there, it waits for it to be made: gRPC would
// fail the call with the error of an earlier attempt, and a kubelet that has just started exits when its first call fails.
func (u *upstream) ready(ctx context.Context) *grpc.ClientConn {
	state := u.conn.GetState()
	if state == connectivity.Ready {
		return u.conn
	}
	trial, err := u.dial(ctx)
	if err != nil {
		return u.conn
	}
	_ = trial.Close()
	// The next attempt comes within redial. ResetConnectBackoff would hasten it, but reads a map of gRPC's unlocked.
	ctx, cancel := context.WithTimeout(ctx, handshakeLimit)
	defer cancel()
	for ; state != connectivity.Ready && state != connectivity.Shutdown; state = u.conn.GetState() {
		if u.conn.Connect(); !u.conn.WaitForStateChange(ctx, state) {
			break
		}
	}
	return u.conn
}

func (u *upstream) close() { _ = u.conn.Close() } // its only error is for closing twice

// Package proxy is the relay between the kubelet and the container runtime.
//
// It forwards messages as bytes, so methods and fields that it has never heard of cross too. Metadata, deadlines,
// cancellation, headers, trailers and statuses cross unchanged, but for the headers that belong to a connection
// (user-agent and the grpc-* encodings) and for traceparent when tracing is on. Beside that it keeps a table of its
// calls for observers to read. No call waits for an observer.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"k8s.io/utils/lru"

	"github.com/crilens/crilens/internal/relay/feed"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxMessage is four times what the kubelet accepts, so that the kubelet's own limit is the one that is met.
	maxMessage = 64 << 20
	// Fixed windows spare each call the pings with which gRPC estimates a link's capacity.
	window = 16 << 20
	// Workers keep their grown stacks from call to call. Calls beyond their number get goroutines of their own.
	workers = 8

	// handshakeTime lets connections that were just accepted finish their handshake, which GOAWAY would reset.
	handshakeTime = 250 * time.Millisecond
	// lastReadTime is how long a drained relay waits for its observer to read the last calls. An idle one reads every second.
	lastReadTime = 2 * time.Second
)

// Options configure a Relay.
type Options struct {
	// Runtime is the path of the runtime's socket, and Image that of the image service if it has its own.
	Runtime, Image string
	// Trace makes a pod's lifecycle calls carry a traceparent, unless they come with a sampled one.
	Trace bool
}

// Relay forwards CRI calls.
type Relay struct {
	runtime, image *upstream
	server         *grpc.Server
	table          *feed.Table
	owners         owners
	trace          atomic.Bool

	// serving ends when the relay starts to drain, and open when it is closed.
	serving, open         context.Context
	stopServing, stopOpen context.CancelFunc
	feeds                 sync.WaitGroup
}

// New returns a relay. It does not need the runtime to be there.
func New(o Options) (*Relay, error) {
	if o.Runtime == "" {
		return nil, errors.New("no runtime endpoint was given")
	}
	runtime := newUpstream(o.Runtime)
	r := &Relay{runtime: runtime, image: runtime, table: feed.NewTable(), owners: owners{lru.New(maxOwners)}}
	if o.Image != "" && o.Image != o.Runtime {
		r.image = newUpstream(o.Image)
	}
	r.trace.Store(o.Trace)
	r.open, r.stopOpen = context.WithCancel(context.Background())
	r.serving, r.stopServing = context.WithCancel(r.open)
	r.server = grpc.NewServer(
		grpc.ForceServerCodecV2(rawCodec{}),
		grpc.UnknownServiceHandler(r.forward),
		grpc.MaxRecvMsgSize(maxMessage),
		grpc.StaticStreamWindowSize(window),
		grpc.StaticConnWindowSize(window),
		grpc.ReadBufferSize(ioBuffer),
		grpc.WriteBufferSize(ioBuffer),
		grpc.NumStreamWorkers(workers),
		grpc.WaitForHandlers(true),
	)
	return r, nil
}

// Serve forwards the calls that arrive on l. It returns nil once the relay drains or is closed.
func (r *Relay) Serve(l net.Listener) error {
	defer context.AfterFunc(r.serving, func() { _ = l.Close() })()
	err := r.server.Serve(peerListener{l, r.table})
	if r.serving.Err() != nil {
		return nil
	}
	return err
}

// ServeFeed lets the observers that connect to l read the table and cut calls. It returns nil once the relay is closed.
func (r *Relay) ServeFeed(l net.Listener) error {
	defer context.AfterFunc(r.open, func() { _ = l.Close() })()
	for {
		conn, err := l.Accept()
		switch {
		case err == nil:
			r.feeds.Go(func() {
				defer context.AfterFunc(r.open, func() { _ = conn.Close() })()
				r.table.Serve(conn)
				_ = conn.Close()
			})
		case r.open.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return err
		default: // out of descriptors, for now
			time.Sleep(100 * time.Millisecond)
		}
	}
}

// SetTrace changes Options.Trace for the calls to come.
func (r *Relay) SetTrace(on bool) { r.trace.Store(on) }

// LastRead is when the process last read the feed; zero if it is not connected to it.
func (r *Relay) LastRead(pid int) time.Time { return r.table.LastRead(pid) }

// Calls describes the calls that Drain would wait for, oldest first.
func (r *Relay) Calls() []string {
	calls, now := r.table.InFlight()
	var lines []string
	for _, c := range calls {
		if c.Endless {
			continue
		}
		what := string(c.Method)
		if c.Target != nil && c.Target.Pod != "" {
			what += " of " + c.Target.Namespace + "/" + c.Target.Pod
		}
		lines = append(lines, fmt.Sprintf("%s (%s)", what, safetext.Duration(now-c.Start)))
	}
	return lines
}

// Drain stops accepting, has clients take their next calls to a new connection, ends the event streams, and waits for
// all other calls. If ctx ends first it returns that error, and the calls go on until Close.
func (r *Relay) Drain(ctx context.Context) error {
	r.stopServing()
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		time.Sleep(handshakeTime)
		r.server.GracefulStop()
		for limit := time.Now().Add(lastReadTime); r.table.Unread() && time.Now().Before(limit); {
			time.Sleep(20 * time.Millisecond)
		}
	}()
	select {
	case <-drained:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close fails the calls in flight and releases everything.
func (r *Relay) Close() {
	r.stopOpen()
	// The upstreams go first: that ends the calls for which a Drain may be waiting with the server's lock held.
	r.runtime.close()
	r.image.close()
	r.server.Stop()
	r.feeds.Wait()
}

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

package proxy

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/relay/feed"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	runtimeService = "/runtime.v1.RuntimeService/"
	imageService   = "/runtime.v1.ImageService/"
	futureMethod   = runtimeService + "HibernatePod"

	// patience is generous, for a loaded machine. No passing test waits it out.
	patience = time.Minute
)

// paths has a method for each of the relay's ways of forwarding.
var paths = map[string]string{
	"poll":      runtimeService + "Status",
	"lifecycle": runtimeService + "StartContainer",
	"stream":    runtimeService + "GetContainerEvents",
	"unknown":   futureMethod,
}

func onEachPath(t *testing.T, test func(t *testing.T, method string)) {
	for name, method := range paths {
		t.Run(name, func(t *testing.T) { test(t, method) })
	}
}

// tester is what testing.T, testing.F and rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func eventually(t tester, what string, holds func() bool) {
	t.Helper()
	for limit := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

func receive[T any](t tester, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		t.Fatalf("waited in vain for %s", what)
	}
	return value
}

func encode(t tester, m proto.Message) []byte {
	t.Helper()
	data, err := proto.Marshal(m)
	must(t, err)
	return data
}

// socketDir is shorter than t.TempDir, whose paths may not fit in a socket's address.
func socketDir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "proxy")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// bytesCodec lets both ends of a test see the bytes on the wire, with none of the relay's code.
type bytesCodec struct{}

func (bytesCodec) Name() string                  { return "" }
func (bytesCodec) Marshal(v any) ([]byte, error) { return v.([]byte), nil }
func (bytesCodec) Unmarshal(data []byte, v any) error {
	*v.(*[]byte) = data
	return nil
}

// handler is a runtime. It has received the first request of the call.
type handler func(s grpc.ServerStream, request []byte) error

func echo(s grpc.ServerStream, request []byte) error { return s.SendMsg(request) }

func answer(reply []byte) handler {
	return func(s grpc.ServerStream, _ []byte) error { return s.SendMsg(reply) }
}

func fail(err error) handler { return func(grpc.ServerStream, []byte) error { return err } }

// held is a call that the runtime keeps until it is given a handler or the caller leaves.
type held struct {
	ctx    context.Context
	finish chan handler
}

func hold(calls chan<- held) handler {
	return func(s grpc.ServerStream, request []byte) error {
		call := held{s.Context(), make(chan handler, 1)}
		calls <- call
		select {
		case h := <-call.finish:
			return h(s, request)
		case <-s.Context().Done():
			return s.Context().Err()
		}
	}
}

type fakeRuntime struct {
	path   string
	server *grpc.Server

	mu      sync.Mutex
	handler handler
}

func startRuntime(t testing.TB, path string, h handler) *fakeRuntime {
	r := &fakeRuntime{path: path, handler: h}
	r.server = grpc.NewServer(grpc.ForceServerCodec(bytesCodec{}), grpc.MaxRecvMsgSize(2*maxMessage), grpc.WaitForHandlers(true),
		grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
			var request []byte
			if err := s.RecvMsg(&request); err != nil {
				return err
			}
			r.mu.Lock()
			h := r.handler
			r.mu.Unlock()
			return h(s, request)
		}))
	l, err := net.Listen("unix", path)
	must(t, err)
	go func() { _ = r.server.Serve(l) }()
	t.Cleanup(r.server.Stop)
	return r
}

func (r *fakeRuntime) set(h handler) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.handler = h
}

type client struct{ *grpc.ClientConn }

func dial(t testing.TB, path string) client {
	conn, err := grpc.NewClient("unix://"+path, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(bytesCodec{}), grpc.MaxCallRecvMsgSize(2*maxMessage)))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return client{conn}
}

// result is all that a caller can see of a call.
type result struct {
	reply           []byte
	header, trailer metadata.MD
	err             error
}

func (c client) call(ctx context.Context, method string, request []byte, options ...grpc.CallOption) (r result) {
	r.err = c.Invoke(ctx, method, request, &r.reply, append(options, grpc.Header(&r.header), grpc.Trailer(&r.trailer))...)
	return r
}

func (c client) start(ctx context.Context, method string, request []byte) <-chan result {
	done := make(chan result, 1)
	go func() { done <- c.call(ctx, method, request) }()
	return done
}

func (c client) stream(t *testing.T, method string) grpc.ClientStream {
	s, err := c.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	must(t, err)
	return s
}

// rig is a relay with a runtime behind it. Its own client comes through the relay.
type rig struct {
	client
	direct  client
	runtime *fakeRuntime
	relay   *Relay
	socket  string

	feed  *feed.Reader
	ended []step.Call
}

func newRig(t testing.TB, o Options, h handler) *rig {
	dir := socketDir(t)
	r := &rig{socket: filepath.Join(dir, "proxy.sock")}
	if o.Runtime == "" {
		o.Runtime = filepath.Join(dir, "runtime.sock")
		r.runtime = startRuntime(t, o.Runtime, h)
	}
	var err error
	r.relay, err = New(o)
	must(t, err)
	calls, err := Listen(r.socket)
	must(t, err)
	observers, err := Listen(filepath.Join(dir, "feed.sock"))
	must(t, err)
	served := make(chan error, 2)
	go func() { served <- r.relay.Serve(calls) }()
	go func() { served <- r.relay.ServeFeed(observers) }()
	t.Cleanup(func() {
		r.relay.Close()
		must(t, receive(t, "a listener's end", served))
		must(t, receive(t, "the other listener's end", served))
	})

	conn, err := net.Dial("unix", observers.Addr().String())
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	r.client, r.direct, r.feed = dial(t, r.socket), dial(t, o.Runtime), feed.NewReader(1, conn)
	return r
}

// read has the relay make the cuts before it returns.
func (r *rig) read(t tester, cuts ...feed.Cut) feed.Batch {
	t.Helper()
	batch, err := r.feed.Read(cuts)
	must(t, err)
	for _, change := range batch.Changes {
		if change.Call.End != nil {
			r.ended = append(r.ended, change.Call)
		}
	}
	return batch
}

// nextEnded returns the next call whose end the feed lists.
func (r *rig) nextEnded(t tester) (call step.Call) {
	t.Helper()
	eventually(t, "the feed has the end of a call", func() bool {
		r.read(t)
		return len(r.ended) > 0
	})
	call, r.ended = r.ended[0], r.ended[1:]
	return call
}

// inFlight returns the one call that the runtime holds, once the feed has shown it.
func (r *rig) inFlight(t tester) step.Call {
	t.Helper()
	changes := r.read(t).Changes
	if len(changes) != 1 || changes[0].Call.End != nil {
		t.Fatalf("the feed has %+v, not the beginning of one call", changes)
	}
	return changes[0].Call
}

// observe makes a call that the runtime ends with h, and returns it as the caller and as an observer saw it. The call
// is shown in flight, so that even a poll is listed.
func (r *rig) observe(ctx context.Context, t tester, method string, request []byte, h handler) (result, step.Call) {
	t.Helper()
	calls := make(chan held, 1)
	r.runtime.set(hold(calls))
	done := r.start(ctx, method, request)
	call := receive(t, fmt.Sprintf("%s to reach the runtime", method), calls)
	r.inFlight(t)
	call.finish <- h
	return receive(t, "the answer", done), r.nextEnded(t)
}

package tracing

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	otlp "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	wire "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// An inbox is a collector that hands each request to the test, and hangs until the test takes it.
type inbox struct {
	otlp.UnimplementedTraceServiceServer
	requests chan *wire.ResourceSpans
	refuse   atomic.Bool
}

func (in *inbox) Export(ctx context.Context, req *otlp.ExportTraceServiceRequest) (*otlp.ExportTraceServiceResponse, error) {
	if in.refuse.Load() {
		return nil, errors.New("refused")
	}
	select {
	case in.requests <- req.GetResourceSpans()[0]:
	case <-ctx.Done():
	}
	return &otlp.ExportTraceServiceResponse{}, nil
}

func (in *inbox) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var req otlp.ExportTraceServiceRequest
	body, err := io.ReadAll(r.Body)
	if err = errors.Join(err, proto.Unmarshal(body, &req)); err == nil && r.URL.Path == tracesPath {
		if _, err = in.Export(r.Context(), &req); err == nil {
			return
		}
	}
	w.WriteHeader(http.StatusBadRequest)
}

// eachProtocol runs test with an Exporter that sends to an inbox.
func eachProtocol(t *testing.T, test func(t *testing.T, e *Exporter, in *inbox, dropped *atomic.Uint64)) {
	for _, protocol := range []string{"grpc", "http/protobuf"} {
		t.Run(protocol, func(t *testing.T) {
			setEnv(t, "TRACES_SAMPLER=always_off")
			in := &inbox{requests: make(chan *wire.ResourceSpans)}
			var endpoint string
			if protocol == "grpc" {
				l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
				if err != nil {
					t.Fatal(err)
				}
				server := grpc.NewServer()
				otlp.RegisterTraceServiceServer(server, in)
				go func() { _ = server.Serve(l) }()
				t.Cleanup(server.Stop)
				endpoint = l.Addr().String()
			} else {
				server := httptest.NewServer(in)
				t.Cleanup(server.Close)
				endpoint = server.URL
			}
			var dropped atomic.Uint64
			e, err := New(Options{Endpoint: endpoint, Node: "n1", Version: "v1", Dropped: func(n uint64) { dropped.Add(n) }})
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _ = e.Close(t.Context()) })
			test(t, e, in, &dropped)
		})
	}
}

func root() Span {
	return Span{TraceID: [16]byte{1}, ID: [8]byte{2}, Name: "start", Start: time.Unix(100, 0), End: time.Unix(141, 0)}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for limit := time.Now().Add(time.Minute); !ok(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatalf("never: %s", what)
		}
	}
}

func TestSpanArrivesAsGiven(t *testing.T) {
	eachProtocol(t, func(t *testing.T, e *Exporter, in *inbox, _ *atomic.Uint64) {
		s := root()
		s.ID, s.Parent, s.Name, s.Call, s.Error = [8]byte{3}, s.ID, "PullImage", true, "no\xff\x1b"
		s.Attributes = []attribute.KeyValue{attribute.String("a", "b\xff"), attribute.StringSlice("c", []string{"d\xff"})}
		s.Links = []Link{{[16]byte{4}, [8]byte{5}}}
		e.Export(s)
		sent := <-in.requests
		sender := map[string]string{}
		for _, a := range sent.GetResource().GetAttributes() {
			sender[a.GetKey()] = a.GetValue().GetStringValue()
		}
		if sender["service.name"] != "crilens" || sender["k8s.node.name"] != "n1" || sender["service.version"] != "v1" {
			t.Errorf("resource = %v", sender)
		}
		got := sent.GetScopeSpans()[0].GetSpans()[0]
		for what, ok := range map[string]bool{
			"trace":     bytes.Equal(got.GetTraceId(), s.TraceID[:]),
			"id":        bytes.Equal(got.GetSpanId(), s.ID[:]),
			"parent":    bytes.Equal(got.GetParentSpanId(), s.Parent[:]),
			"name":      got.GetName() == "PullImage",
			"times":     got.GetStartTimeUnixNano() == 100e9 && got.GetEndTimeUnixNano() == 141e9,
			"kind":      got.GetKind() == wire.Span_SPAN_KIND_CLIENT,
			"status":    got.GetStatus().GetCode() == wire.Status_STATUS_CODE_ERROR && got.GetStatus().GetMessage() == "no??",
			"attribute": got.GetAttributes()[0].GetValue().GetStringValue() == "b?",
			"link":      bytes.Equal(got.GetLinks()[0].GetSpanId(), s.Links[0].ID[:]),
		} {
			if !ok {
				t.Errorf("wrong %s in %v", what, got)
			}
		}

		e.Export(root())
		got = (<-in.requests).GetScopeSpans()[0].GetSpans()[0]
		if want := root(); len(got.GetParentSpanId()) != 0 || !bytes.Equal(got.GetTraceId(), want.TraceID[:]) {
			t.Errorf("root span = %v", got)
		}
	})
}

func TestHungCollectorBlocksNothingAndEveryDropIsCounted(t *testing.T) {
	eachProtocol(t, func(t *testing.T, e *Exporter, _ *inbox, dropped *atomic.Uint64) {
		const spans = 3 * queueSize
		for range spans {
			e.Export(root())
		}
		if got := dropped.Load(); got < spans-queueSize-2*batchSize {
			t.Errorf("only %d spans dropped; the queue is not bounded", got)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if err := e.Close(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("Close = %v", err)
		}
		e.Export(root())
		if got := dropped.Load(); got != spans+1 {
			t.Errorf("dropped %d, want %d", got, spans+1)
		}
	})
}

func TestErrFollowsTheLatestExport(t *testing.T) {
	eachProtocol(t, func(t *testing.T, e *Exporter, in *inbox, dropped *atomic.Uint64) {
		in.refuse.Store(true)
		e.Export(root())
		eventually(t, "an error and a drop", func() bool { return e.Err() != nil && dropped.Load() == 1 })
		in.refuse.Store(false)
		e.Export(root())
		<-in.requests
		eventually(t, "no error", func() bool { return e.Err() == nil })
	})
}

func TestCloseSendsWhatIsQueued(t *testing.T) {
	eachProtocol(t, func(t *testing.T, e *Exporter, in *inbox, dropped *atomic.Uint64) {
		const spans = batchSize + 1
		for range spans {
			e.Export(root())
		}
		closed := make(chan error)
		go func() { closed <- e.Close(t.Context()) }()
		for got := 0; got < spans; {
			got += len((<-in.requests).GetScopeSpans()[0].GetSpans())
		}
		if err := <-closed; err != nil || dropped.Load() != 0 {
			t.Errorf("Close = %v with %d dropped", err, dropped.Load())
		}
	})
}

func TestOffIsNil(t *testing.T) {
	setEnv(t, "")
	e, err := New(Options{})
	e.Export(root())
	if e != nil || errors.Join(err, e.Err(), e.Close(t.Context())) != nil {
		t.Errorf("New = %v, %v", e, err)
	}
}

// Package tracing sends finished spans to an OTLP collector. Nothing in it waits for the collector but Close.
package tracing

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"

	"github.com/crilens/crilens/internal/text/redact"
)

const (
	queueSize = 4096
	batchSize = 256
	// linger is how long a span waits for others to share its request.
	linger = 250 * time.Millisecond
	// exportTimeout bounds one batch, retries included.
	exportTimeout = 10 * time.Second
)

// Options configure an Exporter. The standard OTEL_* variables supply what is left empty, and headers and certificates.
type Options struct {
	// Endpoint is HOST[:PORT], which is plain text, or an http:// or https:// URL.
	Endpoint string
	// Protocol is "grpc", "http/protobuf" or "http/json". If nothing says which, the endpoint's port and form decide.
	Protocol string
	// Node and Version describe the sender.
	Node, Version string
	// Dropped, if set, is told of spans that will not reach the collector. It must be quick and safe for concurrent use.
	Dropped func(n uint64)
	// Log, if set, gets a line when exports begin to fail, and one when they work again.
	Log *slog.Logger
}

// An Exporter is safe for concurrent use. A nil Exporter does nothing.
type Exporter struct {
	queue   chan Span
	dropped func(uint64)
	log     *slog.Logger
	abort   context.CancelFunc
	done    chan struct{}

	mu     sync.Mutex
	closed bool
	err    error
}

// New starts an Exporter without waiting for the collector. It returns nil if tracing is not Enabled.
func New(o Options) (*Exporter, error) {
	if !Enabled(o.Endpoint) {
		return nil, nil
	}
	to, err := findCollector(o.Endpoint, o.Protocol)
	if err != nil {
		return nil, err
	}
	ctx, abort := context.WithCancel(context.Background())
	client, err := to.dial(ctx)
	if err != nil {
		abort()
		return nil, err
	}
	log := cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	e := &Exporter{queue: make(chan Span, queueSize), dropped: o.Dropped, log: log, abort: abort, done: make(chan struct{})}
	if e.dropped == nil {
		e.dropped = func(uint64) {}
	}
	if to.ignored {
		e.log.Warn("the OTLP endpoint's query or login is not sent; put credentials in OTEL_EXPORTER_OTLP_HEADERS", "endpoint", to.url)
	}
	go e.run(ctx, client, sender(o.Node, o.Version))
	return e, nil
}

// Export queues s, or drops it if the queue is full. The caller must not change s's slices afterwards.
func (e *Exporter) Export(s Span) {
	if e != nil && !e.enqueue(s) {
		e.dropped(1)
	}
}

func (e *Exporter) enqueue(s Span) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return false
	}
	select {
	case e.queue <- s:
		return true
	default:
		return false
	}
}

// Err returns the error of the latest export, or nil if that worked or there has been none.
func (e *Exporter) Err() error {
	if e == nil {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.err
}

// Close sends what is queued. If ctx ends first, it drops the rest and returns ctx's error.
func (e *Exporter) Close(ctx context.Context) error {
	if e == nil {
		return nil
	}
	e.mu.Lock()
	if !e.closed {
		e.closed = true
		close(e.queue)
	}
	e.mu.Unlock()
	defer e.abort()
	defer context.AfterFunc(ctx, e.abort)()
	<-e.done
	return ctx.Err()
}

func (e *Exporter) run(ctx context.Context, client sdk.SpanExporter, from *resource.Resource) {
	defer close(e.done)
	for first := range e.queue {
		if len(e.queue) < batchSize {
			time.Sleep(linger)
		}
		batch := []sdk.ReadOnlySpan{first.readOnly(from)}
		for range min(len(e.queue), batchSize-1) {
			batch = append(batch, (<-e.queue).readOnly(from))
		}
		err := ctx.Err()
		if err == nil {
			err = send(ctx, client, batch)
			e.record(err)
		}
		if err != nil {
			e.dropped(uint64(len(batch)))
		}
	}
	_ = client.Shutdown(ctx) // it only closes the connection
}

func send(ctx context.Context, client sdk.SpanExporter, spans []sdk.ReadOnlySpan) error {
	ctx, cancel := context.WithTimeout(ctx, exportTimeout)
	defer cancel()
	return client.ExportSpans(ctx, spans)
}

func (e *Exporter) record(err error) {
	if err != nil {
		// It may repeat the collector's answer, with the key that it refused, or a URL that it redirected to.
		sent, _ := url.PathUnescape(otlpEnv("HEADERS"))
		words := strings.Fields(strings.NewReplacer(",", " ", "=", " ").Replace(otlpEnv("HEADERS") + " " + sent))
		err = errors.New(redact.Error(err.Error(), words...))
	}
	e.mu.Lock()
	before := e.err
	e.err = err
	e.mu.Unlock()
	switch {
	case err != nil && before == nil:
		e.log.Warn("spans are not reaching the collector", "error", err)
	case err == nil && before != nil:
		e.log.Info("spans are reaching the collector again")
	}
}

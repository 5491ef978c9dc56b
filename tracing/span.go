package tracing

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/crilens/crilens/internal/text/safetext"
)

// Span is a finished span whose IDs the caller chose.
type Span struct {
	TraceID [16]byte
	// Parent is zero for a root span.
	ID, Parent [8]byte
	Name       string
	Start, End time.Time
	// Call marks the client's side of an RPC.
	Call bool
	// Error is empty unless the span failed.
	Error      string
	Attributes []attribute.KeyValue
	Links      []Link
}

// Link points to a span of another trace.
type Link struct {
	TraceID [16]byte
	ID      [8]byte
}

// A converter replays Spans through the SDK, the only maker of the type that its exporters take. It is the SDK's
// source of IDs and its processor of ended spans, and serves one goroutine.
type converter struct {
	tracer  trace.Tracer
	current Span
	ended   []sdk.ReadOnlySpan
}

func newConverter(node, version string) *converter {
	ours := []attribute.KeyValue{attribute.String("service.name", "crilens"), attribute.String("service.version", version)}
	if node != "" {
		ours = append(ours, attribute.String("k8s.node.name", node))
	}
	// The error is for a malformed OTEL_RESOURCE_ATTRIBUTES, and comes with a resource of all the rest.
	sender, _ := resource.New(context.Background(), resource.WithAttributes(ours...), resource.WithFromEnv())
	c := &converter{}
	c.tracer = sdk.NewTracerProvider(
		sdk.WithResource(sender), sdk.WithSampler(sdk.AlwaysSample()), sdk.WithIDGenerator(c), sdk.WithSpanProcessor(c),
	).Tracer("github.com/crilens/crilens")
	return c
}

func (c *converter) convert(batch []Span) []sdk.ReadOnlySpan {
	for _, s := range batch {
		c.replay(s)
	}
	ended := c.ended
	c.current, c.ended = Span{}, nil
	return ended
}

func (c *converter) replay(s Span) {
	c.current = s
	options := []trace.SpanStartOption{trace.WithTimestamp(s.Start), trace.WithAttributes(printable(s.Attributes)...)}
	if s.Call {
		options = append(options, trace.WithSpanKind(trace.SpanKindClient))
	}
	for _, l := range s.Links {
		options = append(options, trace.WithLinks(trace.Link{SpanContext: spanContext(l.TraceID, l.ID)}))
	}
	ctx := context.Background()
	if s.Parent != [8]byte{} {
		ctx = trace.ContextWithSpanContext(ctx, spanContext(s.TraceID, s.Parent))
	}
	_, span := c.tracer.Start(ctx, safetext.Name(s.Name), options...)
	if s.Error != "" {
		span.SetStatus(codes.Error, safetext.Message(s.Error))
	}
	span.End(trace.WithTimestamp(s.End))
}

func spanContext(traceID [16]byte, id [8]byte) trace.SpanContext {
	return trace.NewSpanContext(trace.SpanContextConfig{TraceID: traceID, SpanID: id, TraceFlags: trace.FlagsSampled})
}

// printable sanitizes string values: a single one with invalid UTF-8 makes protobuf refuse the whole batch.
func printable(attributes []attribute.KeyValue) []attribute.KeyValue {
	clean := make([]attribute.KeyValue, len(attributes))
	for i, a := range attributes {
		switch a.Value.Type() {
		case attribute.STRING:
			a = a.Key.String(safetext.Message(a.Value.AsString()))
		case attribute.STRINGSLICE:
			lines := a.Value.AsStringSlice()
			for j := range lines {
				lines[j] = safetext.Message(lines[j])
			}
			a = a.Key.StringSlice(lines)
		default:
		}
		clean[i] = a
	}
	return clean
}

func (c *converter) NewIDs(context.Context) (trace.TraceID, trace.SpanID) {
	return c.current.TraceID, c.current.ID
}

func (c *converter) NewSpanID(context.Context, trace.TraceID) trace.SpanID { return c.current.ID }

func (c *converter) OnEnd(s sdk.ReadOnlySpan)                 { c.ended = append(c.ended, s) }
func (*converter) OnStart(context.Context, sdk.ReadWriteSpan) {}
func (*converter) ForceFlush(context.Context) error           { return nil }
func (*converter) Shutdown(context.Context) error             { return nil }

package tracing

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/instrumentation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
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

// sender describes this process to the collector.
func sender(node, version string) *resource.Resource {
	ours := []attribute.KeyValue{attribute.String("service.name", "crilens"), attribute.String("service.version", version)}
	if node != "" {
		ours = append(ours, attribute.String("k8s.node.name", node))
	}
	// The error is for a malformed OTEL_RESOURCE_ATTRIBUTES, and comes with a resource of all the rest.
	r, _ := resource.New(context.Background(), resource.WithAttributes(ours...), resource.WithFromEnv())
	return r
}

// readOnly returns the type that the SDK's exporters take. Only a stub can make one with IDs of the caller's choosing.
func (s Span) readOnly(sender *resource.Resource) sdk.ReadOnlySpan {
	stub := tracetest.SpanStub{
		Name: safetext.Name(s.Name), SpanContext: spanContext(s.TraceID, s.ID), SpanKind: trace.SpanKindInternal,
		StartTime: s.Start, EndTime: s.End, Attributes: printable(s.Attributes),
		Resource: sender, InstrumentationScope: instrumentation.Scope{Name: "github.com/crilens/crilens"},
	}
	if s.Call {
		stub.SpanKind = trace.SpanKindClient
	}
	if s.Parent != [8]byte{} {
		stub.Parent = spanContext(s.TraceID, s.Parent)
	}
	if s.Error != "" {
		stub.Status = sdk.Status{Code: codes.Error, Description: safetext.Message(s.Error)}
	}
	for _, l := range s.Links {
		stub.Links = append(stub.Links, sdk.Link{SpanContext: spanContext(l.TraceID, l.ID)})
	}
	return stub.Snapshot()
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

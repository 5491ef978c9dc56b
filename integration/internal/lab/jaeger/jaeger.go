// Package jaeger reads spans from Jaeger's query API, as its web page does.
package jaeger

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// Span is a span as Jaeger stored it.
type Span struct {
	TraceID, ID, ParentID string
	Name, Service         string
	Start                 time.Time
	Duration              time.Duration
	// Attributes has the span's and its resource's, with numbers and booleans as text.
	Attributes map[string]string
	// Links has the IDs of the traces that the span is linked to.
	Links []string
	// JSON is all that Jaeger has on the span and its resource, events included.
	JSON string
}

// Spans is a list of spans in the order of their starts.
type Spans []Span

// Where keeps the spans that satisfy a condition.
func (s Spans) Where(wanted func(Span) bool) Spans {
	return slices.DeleteFunc(slices.Clone(s), func(span Span) bool { return !wanted(span) })
}

// Named keeps the spans of a name.
func (s Spans) Named(name string) Spans {
	return s.Where(func(span Span) bool { return span.Name == name })
}

// From keeps the spans of a service.
func (s Spans) From(service string) Spans {
	return s.Where(func(span Span) bool { return span.Service == service })
}

// Under keeps the children of a span.
func (s Spans) Under(parent Span) Spans {
	return s.Where(func(span Span) bool { return span.TraceID == parent.TraceID && span.ParentID == parent.ID })
}

func (s Spans) String() string {
	var text strings.Builder
	for _, span := range s {
		fmt.Fprintf(&text, "%s %s: %s, %s (parent %s)\n", span.ID, span.Service, span.Name, span.Duration, span.ParentID)
	}
	return text.String()
}

// Client asks one Jaeger.
type Client struct {
	HTTP *http.Client
	URL  string
}

// Trace returns the spans of a trace; none if Jaeger does not know it.
func (c Client) Trace(ctx context.Context, id string) (Spans, error) {
	return c.query(ctx, "/api/traces/"+url.PathEscape(id))
}

// Search returns the spans of all traces in which a service took part.
func (c Client) Search(ctx context.Context, service string) (Spans, error) {
	return c.query(ctx, "/api/traces?limit=50000&service="+url.QueryEscape(service))
}

func (c Client) query(ctx context.Context, path string) (Spans, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.URL+path, nil)
	if err != nil {
		return nil, err
	}
	response, err := c.HTTP.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return nil, nil
	}
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET %s: %s", path, response.Status)
	}
	var answer struct {
		Data []struct {
			Spans     []json.RawMessage
			Processes map[string]json.RawMessage
		}
	}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return nil, err
	}
	var spans Spans
	for _, trace := range answer.Data {
		for _, raw := range trace.Spans {
			span, err := decodeSpan(raw, trace.Processes)
			if err != nil {
				return nil, err
			}
			spans = append(spans, span)
		}
	}
	slices.SortFunc(spans, func(a, b Span) int { return a.Start.Compare(b.Start) })
	return spans, nil
}

type tag struct {
	Key   string
	Value json.RawMessage
}

func decodeSpan(raw json.RawMessage, processes map[string]json.RawMessage) (Span, error) {
	var wire struct {
		TraceID, SpanID, OperationName, ProcessID string
		StartTime, Duration                       int64
		Tags                                      []tag
		References                                []struct{ RefType, TraceID, SpanID string }
	}
	if err := json.Unmarshal(raw, &wire); err != nil {
		return Span{}, err
	}
	var process struct {
		ServiceName string
		Tags        []tag
	}
	if err := json.Unmarshal(processes[wire.ProcessID], &process); err != nil {
		return Span{}, err
	}
	span := Span{
		TraceID: wire.TraceID, ID: wire.SpanID, Name: wire.OperationName, Service: process.ServiceName,
		Start: time.UnixMicro(wire.StartTime), Duration: time.Duration(wire.Duration) * time.Microsecond,
		Attributes: map[string]string{}, JSON: string(raw) + string(processes[wire.ProcessID]),
	}
	for _, attribute := range slices.Concat(process.Tags, wire.Tags) {
		var text string
		if json.Unmarshal(attribute.Value, &text) != nil {
			text = string(attribute.Value)
		}
		span.Attributes[attribute.Key] = text
	}
	for _, reference := range wire.References {
		if reference.RefType == "CHILD_OF" && reference.TraceID == wire.TraceID {
			span.ParentID = reference.SpanID
		} else {
			span.Links = append(span.Links, reference.TraceID)
		}
	}
	return span, nil
}

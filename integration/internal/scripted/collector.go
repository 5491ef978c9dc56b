package scripted

import (
	"io"
	"net/http"
	"slices"
	"sync"

	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
)

// maxSpans keeps a hundred thousand pods' spans out of memory.
const maxSpans = 10_000

// Collector takes spans over OTLP/HTTP, and keeps the first ones.
type Collector struct {
	mu    sync.Mutex
	spans []*otlp.Span
}

// Spans returns those that were kept.
func (c *Collector) Spans() []*otlp.Span {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.spans)
}

func (c *Collector) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.spans) >= maxSpans {
		return
	}
	var batch otlp.TracesData // the same on the wire as an export request
	if err := proto.Unmarshal(body, &batch); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	for _, resource := range batch.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			c.spans = append(c.spans, scope.Spans...)
		}
	}
}

package lab

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab/jaeger"
)

const jaegerURL = "http://127.0.0.1:16686"

// TraceID is the ID of the trace of a pod's start.
func TraceID(pod *corev1.Pod) string { return strings.ReplaceAll(string(pod.UID), "-", "") }

// Trace returns the spans that Jaeger has under an ID, which may be none.
func (n *Node) Trace(id string) jaeger.Spans {
	n.t.Helper()
	spans, err := n.jaeger().Trace(context.Background(), id)
	n.check(err, "asking Jaeger")
	return spans
}

// Spans returns the spans of every trace in which a service, such as "crilens", took part.
func (n *Node) Spans(service string) jaeger.Spans {
	n.t.Helper()
	spans, err := n.jaeger().Search(context.Background(), service)
	n.check(err, "asking Jaeger")
	return spans
}

// WaitTrace waits until a trace satisfies a condition, and returns it.
func (n *Node) WaitTrace(id, what string, satisfied func(jaeger.Spans) bool) (spans jaeger.Spans) {
	n.t.Helper()
	n.Eventually("trace "+id+" has "+what, func() error {
		if spans = n.Trace(id); !satisfied(spans) {
			return fmt.Errorf("it has:\n%s", spans)
		}
		return nil
	})
	return spans
}

// WaitSpans waits until the trace of the pod's start has a span of each name, and returns it.
func (n *Node) WaitSpans(pod *corev1.Pod, names ...string) jaeger.Spans {
	n.t.Helper()
	return n.WaitTrace(TraceID(pod), fmt.Sprintf("the spans %q", names), func(spans jaeger.Spans) bool {
		for _, name := range names {
			if len(spans.Named(name)) == 0 {
				return false
			}
		}
		return true
	})
}

func (n *Node) jaeger() jaeger.Client {
	n.t.Helper()
	if !n.options.Jaeger {
		n.t.Fatalf("this node has no Jaeger: use lab.Shared, or set Options.Jaeger")
	}
	return jaeger.Client{HTTP: n.HTTP, URL: jaegerURL}
}

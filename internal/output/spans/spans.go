// Package spans turns phases and steps into OpenTelemetry spans.
package spans

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/pod/traceid"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/tracing"
)

// Spans exports through Exporter. With none, it does nothing.
type Spans struct {
	Exporter *tracing.Exporter
	Node     func() string
	// Inferred marks every span as worked out without the kubelet's calls.
	Inferred bool
}

// Step exports a step that has ended, and returns its trace's ID. A poll or a probe gets a span only if it was slow or
// failed. cause may be nil.
func (sp Spans) Step(s *timeline.Step, cause *diagnose.Cause) (trace string) {
	if sp.Exporter == nil || !s.Noteworthy(s.End) && s.Call.End.Expected() {
		return ""
	}
	span := sp.stepSpan(s, cause)
	sp.Exporter.Export(span)
	for _, part := range s.Parts(s.End) {
		sp.Exporter.Export(tracing.Span{
			TraceID: span.TraceID, Parent: span.ID, ID: traceid.NewSpan(), Name: part.Name, Start: part.Start, End: part.End, Attributes: sp.podAttributes(s.Pod, s.Container, s.Image),
		})
	}
	return traceid.Trace(span.TraceID).String()
}

// Phase exports the root span of a phase that has ended.
func (sp Spans) Phase(phase *timeline.Phase) {
	if sp.Exporter == nil {
		return
	}
	span := tracing.Span{
		TraceID: phase.Trace, ID: phase.Trace.Root(), Name: string(phase.Kind), Start: phase.Began(), End: phase.End,
		Attributes: sp.podAttributes(phase.Pod, "", ""),
	}
	if phase.StartUnknown {
		span.Attributes = append(span.Attributes, attribute.Bool("crilens.at_least", true))
	}
	if phase.Interrupted {
		span.Error = "the pod was stopped before it had started"
	}
	if start := traceid.Start(phase.Pod.Ref.UID); phase.Trace != start {
		span.Links = []tracing.Link{{TraceID: start, ID: start.Root()}}
	}
	sp.Exporter.Export(span)
}

// OverBudget shows a hang while it hangs: the step's own span leaves only when it ends.
func (sp Spans) OverBudget(c *timeline.Clock, f decide.Finding, now time.Time) {
	if sp.Exporter == nil {
		return
	}
	budget, _ := c.Budget()
	span := sp.stepSpan(c.Last, f.Cause)
	span.ID, span.Call, span.Start, span.End = traceid.NewSpan(), false, c.Since, now
	span.Name, span.Error = string(c.Step)+" over budget", f.Reported().Summary
	span.Attributes = append(span.Attributes, attribute.Bool("crilens.over_budget", true),
		attribute.Float64("crilens.budget_seconds", budget.Seconds()), attribute.Int("crilens.attempts", c.Attempts))
	sp.Exporter.Export(span)
}

func (sp Spans) stepSpan(s *timeline.Step, cause *diagnose.Cause) tracing.Span {
	span := tracing.Span{
		ID: traceid.NewSpan(), Name: string(s.Name), Start: s.Start, End: s.End, Call: s.Call != nil, Error: s.Error,
		Attributes: append(sp.podAttributes(s.Pod, s.Container, s.Image), attribute.String("crilens.step", string(s.Name))),
	}
	// A poll has a trace of its own, or it would stretch that of a start over the pod's whole life.
	switch trace := s.Pod.Trace(); {
	case s.Phase != nil:
		span.TraceID, span.Parent = s.Phase.Trace, s.Phase.Trace.Root()
	case s.Pod.Ref.UID != "":
		span.Links = append(span.Links, tracing.Link{TraceID: trace, ID: trace.Root()})
		fallthrough
	default:
		span.TraceID = traceid.NewTrace()
	}

	set := func(key attribute.Key, value string) {
		if value != "" {
			span.Attributes = append(span.Attributes, key.String(value))
		}
	}
	set("k8s.container.name", s.Container)
	set("container.id", s.ContainerID)
	set("crilens.outcome", string(s.Outcome))
	if s.StartUnknown {
		span.Attributes = append(span.Attributes, attribute.Bool("crilens.at_least", true))
	}
	if s.Unaccounted() {
		span.Attributes = append(span.Attributes, attribute.Bool("crilens.unaccounted", true))
	}
	if cause != nil {
		span.Attributes = append(span.Attributes, causeAttributes(*cause)...)
	}
	if s.Call == nil {
		return span
	}

	// Semantic conventions 1.45 renamed two of these. Queries may use either name.
	set("rpc.system", "grpc")
	set("rpc.system.name", "grpc")
	set("rpc.method", string(s.Call.Method))
	set("crilens.full_method", s.Call.FullMethod)
	if s.Call.End != nil && !s.Lost {
		span.Attributes = append(span.Attributes, attribute.Int("rpc.grpc.status_code", int(s.Call.End.Code)))
		set("rpc.status_code", code.Code(s.Call.End.Code).String()) //nolint:gosec // a small number
	}
	if t := s.Call.Target; t != nil {
		set("process.executable.name", t.Executable)
		if t.Span != (traceid.Context{}) {
			span.ID = t.Span.Span
		}
		for _, other := range []traceid.Context{t.Span, t.Caller} {
			if other != (traceid.Context{}) && other.Trace != span.TraceID {
				span.Links = append(span.Links, tracing.Link{TraceID: other.Trace, ID: other.Span})
			}
		}
	}
	return span
}

// podAttributes name the pod, its workload and an image: the one given, or else the container's, or else the first one's.
func (sp Spans) podAttributes(p *timeline.Pod, container, image string) []attribute.KeyValue {
	attributes := []attribute.KeyValue{attribute.String("k8s.node.name", sp.Node())}
	if sp.Inferred {
		attributes = append(attributes, attribute.Bool("crilens.inferred", true))
	}
	if p.Ref.UID != "" {
		attributes = append(attributes, attribute.String("k8s.namespace.name", p.Ref.Namespace),
			attribute.String("k8s.pod.name", p.Ref.Name), attribute.String("k8s.pod.uid", p.Ref.UID))
	}
	if p.API != nil && len(p.API.Spec.Containers) > 0 {
		image = cmp.Or(image, evidence.SpecOf(p.API, cmp.Or(container, p.API.Spec.Containers[0].Name)).Image)
		owner := view.OwnerOf(p.API)
		for _, o := range slices.Compact([]view.Owner{owner, owner.Family()}) {
			if slices.Contains(conventionalKinds, o.Kind) {
				attributes = append(attributes, attribute.String("k8s."+strings.ToLower(o.Kind)+".name", o.Name))
			}
		}
	}
	if image != "" {
		attributes = append(attributes, attribute.String("container.image.name", image))
	}
	return attributes
}

// conventionalKinds are the workloads for which OpenTelemetry has an attribute.
var conventionalKinds = []string{"Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "CronJob", "ReplicationController"}

func causeAttributes(cause diagnose.Cause) []attribute.KeyValue {
	evidence := make([]string, len(cause.Evidence))
	for i, fact := range cause.Evidence {
		evidence[i] = fact.Text
	}
	return []attribute.KeyValue{
		attribute.String("crilens.cause", string(cause.Code)),
		attribute.String("crilens.cause.summary", cause.Summary),
		attribute.StringSlice("crilens.cause.evidence", evidence),
	}
}

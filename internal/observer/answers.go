package observer

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// stuckAfter is how long a collector's read may be outstanding before doctor hears of it.
const stuckAfter = 10 * time.Second

// Status implements admin.Source.
func (o *observer) Status(ctx context.Context, all bool) (status view.Status, err error) {
	o.refresh(ctx)
	err = o.do(ctx, func(now time.Time) { status = o.answers().Status(o.header(now), all) })
	return status, err
}

// Explain implements admin.Source.
func (o *observer) Explain(ctx context.Context, name string, detail view.Detail) (view.Explanation, error) {
	explanation, _, err := o.explain(ctx, name, detail)
	return explanation, err
}

// Record implements admin.Source.
func (o *observer) Record(ctx context.Context, name string) (recording.Recording, error) {
	explanation, basis, err := o.explain(ctx, name, view.Detail{})
	return recording.New(explanation, basis), err
}

func (o *observer) explain(ctx context.Context, name string, detail view.Detail) (explanation view.Explanation, basis answers.Basis, err error) {
	o.refresh(ctx)
	var missing error
	err = o.do(ctx, func(now time.Time) { explanation, basis, missing = o.answers().Explain(o.header(now), name, detail) })
	return explanation, basis, cmp.Or(err, missing)
}

func (o *observer) answers() answers.Node {
	return answers.Node{
		Timeline: o.timeline, Findings: o.findings, Health: o.health, Traced: o.spans.Exporter != nil, APIStale: o.apiErr != nil, Latest: o.latest,
	}
}

// Health implements admin.Source.
func (o *observer) Health(ctx context.Context) (health view.Health, err error) {
	err = o.do(ctx, func(now time.Time) {
		health = view.Health{
			Version: o.Version, Node: o.link.Node(), KubeletPID: o.health.Route.Kubelet, KubeletConnected: o.health.Route.Connected(now),
			KubeletAwaited: o.health.Route.Awaited(now), APIConnecting: errors.Is(o.apiErr, kube.ErrConnecting),
			RuntimeError: runtimeError(o.health.Runtime), APIError: text(o.apiErr), TracingError: text(o.spans.Exporter.Err()),
		}
		if o.history != nil {
			health.HistoryError = text(o.history.Err())
		}
	})
	blocked := o.runner.Blocked()
	for _, name := range slices.Sorted(maps.Keys(blocked)) {
		if age := time.Since(blocked[name]); age >= stuckAfter {
			health.StuckProbes = append(health.StuckProbes, view.StuckProbe{Name: name, Seconds: age.Seconds()})
		}
	}
	return health, err
}

func text(err error) string {
	if err == nil {
		return ""
	}
	return safetext.Message(err.Error())
}

func runtimeError(runtime evidence.Runtime) string {
	if runtime.Silent > time.Second {
		return "no answer for " + safetext.Duration(runtime.Silent)
	}
	return runtime.Down
}

func (o *observer) header(now time.Time) view.Header {
	h := view.Header{SchemaVersion: view.SchemaVersion, Node: o.link.Node(), Source: view.Snapshot, Time: now}
	switch {
	case o.health.Route.Proxied(now):
		h.Source = view.Proxy
	case o.snapshot():
		h.Notes = append(h.Notes, "This is a snapshot: no running crilens answered. Its proxy would add the call that hangs, "+
			"exact ages, earlier attempts and their errors, and events.")
	case o.health.Route.Direct:
		h.Source = view.Observer
	case o.health.Route.Kubelet != 0:
		h.Notes = append(h.Notes, "This is a snapshot: the kubelet is not coming through crilens. \"crilens doctor\" says why.")
	default:
		h.Notes = append(h.Notes, "This is a snapshot: no kubelet is connected to crilens.")
	}
	if o.apiErr != nil {
		h.Notes = append(h.Notes, "The API server cannot be read, so pods that are in no call may be missing: "+text(o.apiErr))
	}
	return h
}

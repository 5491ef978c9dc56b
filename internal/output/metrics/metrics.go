// Package metrics serves what crilens sees to Prometheus. No label names a pod, and each label has a fixed set of values.
package metrics

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
)

// DropKind says what crilens dropped rather than make a call wait.
type DropKind string

// The kinds.
const (
	DroppedCalls    DropKind = "calls"
	DroppedEvents   DropKind = "events"
	DroppedSpans    DropKind = "spans"
	DroppedLogLines DropKind = "log_lines"
	DroppedPods     DropKind = "pods"
	DroppedHistory  DropKind = "history"
)

// Metrics is safe for concurrent use.
type Metrics struct {
	// MaxWorkloads is how many workloads get a label value of their own. It must be set before the first start.
	MaxWorkloads int

	starts, steps  *prometheus.HistogramVec
	workloads      map[string]bool
	handler        http.Handler
	overBudget     *prometheus.CounterVec
	cut            *prometheus.CounterVec
	dropped        *prometheus.CounterVec
	probeDurations *prometheus.HistogramVec
	probeFailures  *prometheus.CounterVec

	mu        sync.Mutex
	durations map[durationKey]*histogram
	gauges    Gauges
	stalls    map[diagnose.Code]bool // all that have been seen
}

// New returns the metrics of a crilens of this version.
func New(version string) *Metrics {
	registry := prometheus.NewRegistry()
	auto := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return auto.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	m := &Metrics{
		durations:     map[durationKey]*histogram{},
		gauges:        Gauges{InFlight: map[step.Name]Flight{}, Stuck: map[Stuck]int{}},
		workloads:     map[string]bool{},
		steps:         prometheus.NewHistogramVec(native(durationName, durationHelp, step.Bounds[:]), durationLabels),
		starts:        auto.NewHistogramVec(native("crilens_pod_start_duration_seconds", "How long pods took from their creation until they were first Ready.", startBounds), []string{"workload"}),
		stalls:        map[diagnose.Code]bool{},
		overBudget:    counter("crilens_steps_over_budget_total", "Steps that passed their budget.", "step", "cause"),
		cut:           counter("crilens_calls_cut_total", "Calls that were cut, or would have been.", "step", "report_only"),
		dropped:       counter("crilens_dropped_total", "What crilens dropped rather than make a call wait.", "kind"),
		probeFailures: counter("crilens_probe_failures_total", "Runs of a probe that failed, passed their time limit or were skipped.", "probe"),
		probeDurations: auto.NewHistogramVec(prometheus.HistogramOpts{
			Name: "crilens_probe_duration_seconds", Help: "How long the runs of a probe took.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 7),
		}, []string{"probe"}),
	}
	// A counter that first appears at 1 shows no increase.
	for _, kind := range []DropKind{DroppedCalls, DroppedEvents, DroppedSpans, DroppedLogLines, DroppedPods, DroppedHistory} {
		m.Dropped(kind, 0)
	}
	auto.NewGauge(prometheus.GaugeOpts{
		Name: "crilens_build_info", Help: "Always 1; the labels describe the build.",
		ConstLabels: prometheus.Labels{"version": version, "goversion": runtime.Version()},
	}).Set(1)
	// A registry gathers all metrics before it writes any, so a slow scraper holds no collector's lock.
	registry.MustRegister(prometheus.CollectorFunc(m.collect),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	m.handler = promhttp.HandlerFor(registry, promhttp.HandlerOpts{EnableOpenMetrics: true, MaxRequestsInFlight: 8})
	return m
}

// Handler serves the metrics, with exemplars to a scraper that asks for OpenMetrics.
func (m *Metrics) Handler() http.Handler { return m.handler }

// OverBudget counts a step that passed its budget.
func (m *Metrics) OverBudget(name step.Name, cause diagnose.Code) {
	m.overBudget.WithLabelValues(string(knownStep(name)), string(knownCause(cause))).Inc()
}

// Cut counts a call that was cut, or under reportOnly would have been.
func (m *Metrics) Cut(name step.Name, reportOnly bool) {
	m.cut.WithLabelValues(string(knownStep(name)), strconv.FormatBool(reportOnly)).Inc()
}

// Probe counts a run of a collector, which the metrics' names call a probe. One that was skipped took no time.
func (m *Metrics) Probe(name string, took time.Duration, failed bool) {
	if failures := m.probeFailures.WithLabelValues(name); failed {
		failures.Inc()
	}
	if took > 0 {
		m.probeDurations.WithLabelValues(name).Observe(took.Seconds())
	}
}

// Dropped counts n things of one kind.
func (m *Metrics) Dropped(kind DropKind, n uint64) {
	m.dropped.WithLabelValues(string(kind)).Add(float64(n))
}

var steps = sync.OnceValue(step.Known)

// knownStep bounds the labels that come through the feed, which may be from a newer relay.
func knownStep(name step.Name) step.Name {
	if slices.Contains(steps(), name) {
		return name
	}
	return step.Other
}

func knownOutcome(o step.Outcome) step.Outcome {
	if o == step.OK || o.Abandoned() {
		return o
	}
	return step.Error
}

// knownCause needs no list: codes are constants of this build, and never come from outside.
func knownCause(code diagnose.Code) diagnose.Code { return cmp.Or(code, diagnose.Unknown) }

// Serve serves the metrics to the network, and nothing that names a pod.
func (m *Metrics) Serve(ctx context.Context, l net.Listener) error {
	const limit = 10 * time.Second
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", m.handler)
	server := &http.Server{Handler: mux, ReadTimeout: limit, WriteTimeout: limit, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 16 << 10}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

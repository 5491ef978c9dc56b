package metrics

import (
	"encoding/hex"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/crilens/crilens/internal/pod/step"
)

const durationName, durationHelp = "crilens_step_duration_seconds", "How long finished steps took."

var (
	durationLabels = []string{"step", "outcome"}
	durationDesc   = prometheus.NewDesc(durationName, durationHelp, durationLabels, nil)
	startBounds    = []float64{1, 2, 3, 5, 7.5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 1800}
)

// native is a histogram with these buckets, and beside them native ones that are a tenth apart, for a scraper that asks.
func native(name, help string, bounds []float64) prometheus.HistogramOpts {
	return prometheus.HistogramOpts{Name: name, Help: help, Buckets: bounds, NativeHistogramBucketFactor: 1.1, NativeHistogramMaxBucketNumber: 160}
}

// Start counts a whole start. The first MaxWorkloads workloads are named, and the rest share the value "other".
func (m *Metrics) Start(workload string, d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.MaxWorkloads == 0:
		workload = ""
	case len(m.workloads) < m.MaxWorkloads:
		m.workloads[workload] = true
	case !m.workloads[workload]:
		workload = "other"
	}
	m.starts.WithLabelValues(workload).Observe(d.Seconds())
}

type durationKey struct {
	step    step.Name
	outcome step.Outcome
}

// histogram is for polls. It stands in for the library's, which cannot take whole buckets from the relay.
type histogram struct {
	seconds   float64 // a time.Duration would overflow after 292 years of calls, which many at once can reach
	buckets   [len(step.Bounds) + 1]uint64
	exemplars [len(step.Bounds) + 1]prometheus.Exemplar // the latest of each bucket
}

func (m *Metrics) histogram(name step.Name, o step.Outcome) *histogram {
	key := durationKey{knownStep(name), knownOutcome(o)}
	if m.durations[key] == nil {
		m.durations[key] = &histogram{}
	}
	return m.durations[key]
}

// Step counts a finished step. traceID may be empty.
func (m *Metrics) Step(name step.Name, o step.Outcome, d time.Duration, traceID string) {
	var exemplar prometheus.Labels
	// One bad exemplar would fail the whole scrape.
	if id, err := hex.DecodeString(traceID); err == nil && len(id) == 16 {
		exemplar = prometheus.Labels{"trace_id": traceID}
	}
	seconds := max(d, 0).Seconds()
	if name.Is(step.Lifecycle) {
		m.steps.WithLabelValues(string(name), string(knownOutcome(o))).(prometheus.ExemplarObserver).ObserveWithExemplar(seconds, exemplar)
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.histogram(name, o)
	i, _ := slices.BinarySearch(step.Bounds[:], seconds)
	h.buckets[i]++
	if h.seconds += seconds; exemplar != nil {
		h.exemplars[i] = prometheus.Exemplar{Value: seconds, Timestamp: time.Now(), Labels: exemplar}
	}
}

// Tally counts finished polls in bulk.
func (m *Metrics) Tally(t step.Tally) {
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.histogram(t.Method, t.Outcome)
	h.seconds += t.Sum.Seconds()
	for i, n := range t.Buckets {
		h.buckets[i] += n
	}
}

func (h *histogram) metric(key durationKey) prometheus.Metric {
	var count uint64
	var exemplars []prometheus.Exemplar
	cumulative := make(map[float64]uint64, len(step.Bounds))
	for i, n := range h.buckets {
		count += n
		if i < len(step.Bounds) {
			cumulative[step.Bounds[i]] = count
		}
		if h.exemplars[i].Labels != nil {
			exemplars = append(exemplars, h.exemplars[i])
		}
	}
	m := prometheus.MustNewConstHistogram(durationDesc, count, h.seconds, cumulative, string(key.step), string(key.outcome))
	if exemplars == nil {
		return m
	}
	return prometheus.MustNewMetricWithExemplars(m, exemplars...)
}

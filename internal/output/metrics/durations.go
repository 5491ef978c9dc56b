package metrics

import (
	"encoding/hex"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/crilens/crilens/internal/pod/step"
)

var durationDesc = prometheus.NewDesc("crilens_step_duration_seconds",
	"How long finished steps took.", []string{"step", "outcome"}, nil)

type durationKey struct {
	step    step.Name
	outcome step.Outcome
}

// histogram stands in for the library's, which cannot take whole buckets from the relay.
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
	m.mu.Lock()
	defer m.mu.Unlock()
	h, seconds := m.histogram(name, o), max(d, 0).Seconds()
	i, _ := slices.BinarySearch(step.Bounds[:], seconds)
	h.buckets[i]++
	h.seconds += seconds
	// One bad exemplar would fail the whole scrape.
	if id, err := hex.DecodeString(traceID); err == nil && len(id) == 16 {
		h.exemplars[i] = prometheus.Exemplar{
			Value: seconds, Timestamp: time.Now(), Labels: prometheus.Labels{"trace_id": traceID},
		}
	}
}

// Tally counts finished calls in bulk.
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

package metrics

import (
	"encoding/hex"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/crilens/crilens/internal/pod/step"
)

var durationDesc = prometheus.NewDesc("crilens_step_duration_seconds",
	"How long finished steps took.", []string{"step", "outcome"}, nil)

// durations is a histogram that, unlike the library's, can also take whole buckets from the relay.
type durations struct {
	mu     sync.Mutex
	series map[durationKey]*histogram
}

type durationKey struct {
	step    step.Name
	outcome step.Outcome
}

type histogram struct {
	seconds   float64 // a time.Duration would overflow after 292 years of calls, which many at once can reach
	buckets   [len(step.Bounds) + 1]uint64
	exemplars [len(step.Bounds) + 1]prometheus.Exemplar // the latest of each bucket
}

func newDurations() *durations { return &durations{series: map[durationKey]*histogram{}} }

func (ds *durations) histogram(name step.Name, o step.Outcome) *histogram {
	key := durationKey{knownStep(name), knownOutcome(o)}
	if ds.series[key] == nil {
		ds.series[key] = &histogram{}
	}
	return ds.series[key]
}

func (ds *durations) observe(name step.Name, o step.Outcome, d time.Duration, traceID string) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	h := ds.histogram(name, o)
	i, _ := slices.BinarySearch(step.Bounds[:], d.Seconds())
	h.buckets[i]++
	h.seconds += d.Seconds()
	// One bad exemplar would fail the whole scrape.
	if id, err := hex.DecodeString(traceID); err == nil && len(id) == 16 {
		h.exemplars[i] = prometheus.Exemplar{
			Value: d.Seconds(), Timestamp: time.Now(), Labels: prometheus.Labels{"trace_id": traceID},
		}
	}
}

func (ds *durations) merge(t step.Tally) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	h := ds.histogram(t.Method, t.Outcome)
	h.seconds += t.Sum.Seconds()
	for i, n := range t.Buckets {
		h.buckets[i] += n
	}
}

func (ds *durations) collect(out chan<- prometheus.Metric) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	for key, h := range ds.series {
		out <- h.metric(key)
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

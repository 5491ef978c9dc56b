package metrics

import (
	"iter"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// Gauges is the state of the node at one moment.
type Gauges struct {
	InFlight         map[step.Name]Flight
	Stuck            map[Stuck]int // pods
	Stall            diagnose.Code // the cause in the node's verdict, if any
	KubeletConnected bool
	// Observing leaves KubeletConnected out, as in observe mode a kubelet that goes direct is no cause for alarm.
	Observing        bool
	ObserverRestarts uint64
}

// Flight is the unfinished calls of one method.
type Flight struct {
	Calls  int
	Oldest time.Time
}

func (f Flight) plus(other Flight) Flight {
	if f.Calls == 0 || other.Calls > 0 && other.Oldest.Before(f.Oldest) {
		f.Oldest = other.Oldest
	}
	return Flight{f.Calls + other.Calls, f.Oldest}
}

// Stuck is a way in which pods are stuck.
type Stuck struct {
	Step  step.Name
	Cause diagnose.Code
}

var (
	inFlightDesc = prometheus.NewDesc("crilens_calls_in_flight",
		"Calls that the runtime has not answered yet.", []string{"method"}, nil)
	oldestDesc = prometheus.NewDesc("crilens_oldest_call_age_seconds",
		"Age of the oldest call in flight, or 0.", []string{"method"}, nil)
	stuckDesc = prometheus.NewDesc("crilens_stuck_pods",
		"Pods that are in a step past its budget now.", []string{"step", "cause"}, nil)
	stalledDesc = prometheus.NewDesc("crilens_node_stalled",
		"1 for the cause that keeps new pods from starting, as in the Node's condition RuntimeStalled.", []string{"cause"}, nil)
	connectedDesc = prometheus.NewDesc("crilens_kubelet_connected",
		"1 if the kubelet's calls come through crilens.", nil, nil)
	restartsDesc = prometheus.NewDesc("crilens_observer_restarts_total",
		"Times that the relay has replaced an observer that died or stopped answering.", nil, nil)
)

// Set replaces the gauges, and does not keep g's maps. A series that has been seen stays at zero, so that a graph shows
// trouble ending rather than a gap.
func (m *Metrics) Set(g Gauges) {
	m.mu.Lock()
	defer m.mu.Unlock()
	flights, stuck := zeroed(m.gauges.InFlight), zeroed(m.gauges.Stuck)
	for method, f := range g.InFlight {
		flights[knownStep(method)] = flights[knownStep(method)].plus(f)
	}
	for way, pods := range g.Stuck {
		stuck[Stuck{knownStep(way.Step), knownCause(way.Cause)}] += pods
	}
	if g.Stall != "" {
		m.stalls[g.Stall] = true
	}
	g.InFlight, g.Stuck = flights, stuck
	m.gauges = g
}

func zeroed[K comparable, V any](series map[K]V) map[K]V {
	for key := range series {
		series[key] = *new(V)
	}
	return series
}

// collect gives the registry the series that Metrics keeps by itself.
func (m *Metrics) collect(out chan<- prometheus.Metric) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.steps.Collect(out)
	for key, h := range m.durations {
		out <- h.metric(key)
	}
	gauge := func(desc *prometheus.Desc, v float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, v, labels...)
	}
	out <- prometheus.MustNewConstMetric(restartsDesc, prometheus.CounterValue, float64(m.gauges.ObserverRestarts))
	if !m.gauges.Observing {
		gauge(connectedDesc, oneIf(m.gauges.KubeletConnected))
	}
	for method, f := range m.gauges.InFlight {
		var age time.Duration
		if f.Calls > 0 && !f.Oldest.IsZero() {
			age = max(time.Since(f.Oldest), 0)
		}
		gauge(inFlightDesc, float64(f.Calls), string(method))
		gauge(oldestDesc, age.Seconds(), string(method))
	}
	for way, pods := range m.gauges.Stuck {
		gauge(stuckDesc, float64(pods), string(way.Step), string(way.Cause))
	}
	for cause := range m.stalls {
		gauge(stalledDesc, oneIf(cause == m.gauges.Stall), string(cause))
	}
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

// InFlight sums up the calls by method. An event stream is not waiting for an answer.
func InFlight(calls iter.Seq[*timeline.Step]) map[step.Name]Flight {
	flights := map[step.Name]Flight{}
	for s := range calls {
		if !s.Call.Endless {
			flights[s.Call.Method] = flights[s.Call.Method].plus(Flight{1, s.Start})
		}
	}
	return flights
}

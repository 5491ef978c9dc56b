package metrics

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
)

// expect scrapes m as Prometheus does, and looks for lines that start with each of wants.
func expect(t *testing.T, m *Metrics, wants ...string) string {
	t.Helper()
	req := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil)
	req.Header.Set("Accept", "application/openmetrics-text;version=1.0.0")
	rec := httptest.NewRecorder()
	m.Handler().ServeHTTP(rec, req)
	if rec.Code != http.StatusOK {
		t.Fatalf("status %d: %s", rec.Code, rec.Body)
	}
	for _, want := range wants {
		if !strings.Contains(rec.Body.String(), "\n"+want) {
			t.Errorf("no line %q in:\n%s", want, rec.Body)
		}
	}
	return rec.Body.String()
}

func TestStepsAndTalliesShareAHistogram(t *testing.T) {
	const trace = "0123456789abcdef0123456789abcdef"
	m := New("v1")
	m.Step(step.ExecSync, step.OK, 30*time.Second, trace)
	m.Step(step.ExecSync, step.OK, 2*time.Hour, trace)
	m.Step(step.ExecSync, step.OK, time.Second, "not a trace ID \xff")
	tally := step.Tally{Method: step.ExecSync, Outcome: step.OK}
	tally.Add(time.Second)
	tally.Add(time.Second)
	m.Tally(tally)
	const series = `crilens_step_duration_seconds_%s{outcome="ok",step="ExecSync"%s} %s`
	expect(t, m,
		fmt.Sprintf(series, "bucket", `,le="0.5"`, "0\n"),
		fmt.Sprintf(series, "bucket", `,le="1.0"`, "3\n"),
		fmt.Sprintf(series, "bucket", `,le="30.0"`, `4 # {trace_id="`+trace+`"} 30.0`),
		fmt.Sprintf(series, "bucket", `,le="3600.0"`, "4\n"),
		fmt.Sprintf(series, "bucket", `,le="+Inf"`, `5 # {trace_id="`+trace+`"} 7200.0`),
		fmt.Sprintf(series, "sum", "", "7233.0\n"),
		fmt.Sprintf(series, "count", "", "5\n"))
}

func TestCounters(t *testing.T) {
	m := New("v1")
	m.OverBudget(step.RunPodSandbox, "cni-hung")
	m.OverBudget(step.PullImage, "")
	m.Cut(step.PullImage, true)
	m.Dropped(DroppedSpans, 7)
	expect(t, m,
		`crilens_steps_over_budget_total{cause="cni-hung",step="RunPodSandbox"} 1.0`,
		`crilens_steps_over_budget_total{cause="unknown",step="PullImage"} 1.0`,
		`crilens_calls_cut_total{report_only="true",step="PullImage"} 1.0`,
		`crilens_dropped_total{kind="spans"} 7.0`, `crilens_dropped_total{kind="events"} 0.0`,
		"crilens_build_info{", "go_goroutines ", "process_resident_memory_bytes ")
}

func TestGaugesAgeAndReturnToZero(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New("v1")
		m.Set(Gauges{
			InFlight: map[step.Name]Flight{
				step.PullImage: {2, time.Now()}, "New": {1, time.Now().Add(-time.Minute)}, "Newer": {3, time.Now()},
			},
			Stuck:            map[Stuck]int{{step.PullImage, "pull-stalled"}: 2},
			Stall:            "pull-queued",
			KubeletConnected: true, ObserverRestarts: 3,
		})
		time.Sleep(41 * time.Second)
		expect(t, m,
			`crilens_calls_in_flight{method="PullImage"} 2.0`, `crilens_oldest_call_age_seconds{method="PullImage"} 41.0`,
			`crilens_calls_in_flight{method="Other"} 4.0`, `crilens_oldest_call_age_seconds{method="Other"} 101.0`,
			`crilens_stuck_pods{cause="pull-stalled",step="PullImage"} 2.0`, `crilens_node_stalled{cause="pull-queued"} 1.0`,
			"crilens_kubelet_connected 1.0", "crilens_observer_restarts_total 3.0")
		m.Set(Gauges{})
		expect(t, m,
			`crilens_calls_in_flight{method="PullImage"} 0.0`, `crilens_oldest_call_age_seconds{method="PullImage"} 0.0`,
			`crilens_stuck_pods{cause="pull-stalled",step="PullImage"} 0.0`, `crilens_node_stalled{cause="pull-queued"} 0.0`,
			"crilens_kubelet_connected 0.0")
	})
}

func TestCallersCannotMintLabels(t *testing.T) {
	m := New("v1")
	var callers sync.WaitGroup
	for i := range 20 {
		callers.Go(func() {
			name := step.Name(fmt.Sprint("minted\xff", i))
			m.Step(name, step.Outcome(name), time.Second, "")
			m.Tally(step.Tally{Method: name, Outcome: step.Outcome(name)})
			m.OverBudget(name, diagnose.Unknown)
			m.Cut(name, false)
			m.Set(Gauges{InFlight: map[step.Name]Flight{name: {}}, Stuck: map[Stuck]int{{Step: name}: 1}})
		})
	}
	expect(t, m)
	callers.Wait()
	if text := expect(t, m, `crilens_step_duration_seconds_count{outcome="error",step="Other"} 20`); strings.Contains(text, "minted") {
		t.Errorf("a caller's name became a label:\n%s", text)
	}
}

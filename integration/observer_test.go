package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

func TestLostObserverCostsNoCall(t *testing.T) {
	t.Parallel()
	n := lab.Start(t, lab.Options{Config: "budgets: {RunPodSandbox: 3s}"})
	relay := n.PID(lab.Crilens)
	stopDirect, stopProxied := keepCalling(t, n.CRI), keepCalling(t, n.DialCRI(lab.ProxySocket))

	for round, loss := range []struct {
		how  string
		lose func(lab.Component)
	}{
		{"killed", n.Kill},
		{"frozen", func(c lab.Component) { n.Freeze(c) }},
	} {
		// The warning is left to the successor: this observer is lost before the budget runs out.
		stuck := n.Pod(loss.how)
		hang := n.HangCNI(stuck, lab.CNIHang{})
		created := time.Now()
		n.Create(stuck)
		churn := []*corev1.Pod{n.Create(n.Pod(loss.how + "-0")), n.Create(n.Pod(loss.how + "-1"))}
		hang.WaitHit()
		hanging := time.Now()
		observer := n.PID(lab.Observer)
		loss.lose(lab.Observer)

		churn = append(churn, n.Create(n.Pod(loss.how+"-2")), n.Create(n.Pod(loss.how+"-3")))
		for _, pod := range churn {
			n.Delete(n.WaitRunning(pod))
		}
		for _, pod := range churn {
			n.WaitGone(pod)
			if events := n.PodEvents(pod).Warnings(); len(events) > len(events.FromCrilens()) {
				t.Errorf("with the observer %s, the kubelet had trouble:\n%s", loss.how, events)
			}
		}

		n.WaitExited(observer)
		n.WaitMetric(float64(round+1), "crilens_observer_restarts_total")
		n.WaitPodEvent(stuck, "StepOverBudget", "RunPodSandbox")
		got := n.WaitExplain(stuck, "RunPodSandbox", func(e lab.Explanation) bool { return e.Step == "RunPodSandbox" })
		if got.Since.Before(created.Truncate(time.Second)) || got.Since.After(hanging) {
			t.Errorf("the successor has the call start at %s; it started between %s and %s", got.Since, created, hanging)
		}
		// The gauge may be a moment old.
		age := time.Since(hanging) - 2*time.Second
		if got := n.Metrics().Sum("crilens_oldest_call_age_seconds", "method=RunPodSandbox"); got < age.Seconds() {
			t.Errorf("the successor gives the call's age as %.1fs, want at least %s", got, age)
		}
		hang.Lift()
		n.WaitRunning(stuck)
	}

	direct, proxied := stopDirect(), stopProxied()
	t.Logf("of %d calls through crilens the slowest took %s; directly, %s", proxied.count, proxied.slowest, direct.slowest)
	if proxied.err != nil || proxied.count == 0 {
		t.Errorf("of %d calls through crilens, these failed: %v", proxied.count, proxied.err)
	}
	// A call that waited for a frozen observer would take the seconds until its replacement.
	if proxied.slowest > direct.slowest+2*time.Second {
		t.Error("a call through crilens was held up")
	}
	if log := n.Log(lab.Kubelet); strings.Contains(log, "code = Unavailable") {
		t.Error("the kubelet found its endpoint unavailable")
	}
	if now := n.PID(lab.Crilens); now != relay {
		t.Errorf("the relay was replaced: process %d is now %d", relay, now)
	}
}

type callRecord struct {
	count   int
	slowest time.Duration
	err     error
}

// keepCalling lists sandboxes twenty times a second until stop is called.
func keepCalling(t *testing.T, cri lab.CRI) (stop func() callRecord) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan callRecord, 1)
	go func() {
		var record callRecord
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			began := time.Now()
			if _, err := cri.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{}); err != nil && ctx.Err() == nil {
				record.err = errors.Join(record.err, fmt.Errorf("call %d: %w", record.count, err))
			}
			record.count, record.slowest = record.count+1, max(record.slowest, time.Since(began))
		}
		done <- record
	}()
	return func() callRecord {
		cancel()
		return <-done
	}
}

package decide

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// hangingCall is one RunPodSandbox in flight.
type hangingCall struct {
	*testCall
	findings *Findings
	alerts   *Alerts
	// cause is what each inspection finds.
	cause diagnose.Cause
	sent  []Notification
	times []time.Duration
}

func newHangingCall(t *testing.T, configText string) *hangingCall {
	h := &hangingCall{testCall: beginCall(t, configText, step.RunPodSandbox), findings: NewFindings(), cause: diagnose.Cause{
		Code: "cni-hung", Traits: diagnose.HoldsCall, Summary: "a plugin waits", Advice: "ask the operator", OperatorAdvice: "look at process 977",
		Evidence: []diagnose.Fact{{Text: "977 holds /run/xtables.lock"}},
	}}
	h.alerts, h.OnClockStopped = NewAlerts(h.findings), h.ClockStopped
	return h
}

func (h *hangingCall) ClockStopped(c *timeline.Clock, at time.Time) {
	h.note(h.alerts.ClockStopped(c, at))
}

func (h *hangingCall) note(due []Notification) {
	for _, n := range due {
		h.sent, h.times = append(h.sent, n), append(h.times, h.Now.Sub(h.Began))
	}
}

// pass has an inspection every second.
func (h *hangingCall) pass(d time.Duration) {
	for range d / time.Second {
		h.Pass(time.Second)
		for _, c := range slices.Collect(h.Timeline.Clocks()) {
			h.Timeline.Observe(c, h.findings.Note(c, evidence.Snapshot{}, h.cause, h.Now).Activity(), h.Now)
			h.note(h.alerts.Due(c, h.Now))
		}
		h.note(h.alerts.Progress(h.Timeline, h.Now))
	}
}

// require takes the times and causes of the sent with this reason, as in "30s cni-hung".
func (h *hangingCall) require(t *testing.T, reason Reason, want ...string) {
	t.Helper()
	var got []string
	for i, n := range h.sent {
		if n.Reason == reason {
			got = append(got, fmt.Sprint(h.times[i], " ", n.Cause))
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s came at %q, want %q", reason, got, want)
	}
}

func TestStepWithinFiveSecondsSaysNothing(t *testing.T) {
	h := newHangingCall(t, "")
	h.pass(4 * time.Second)
	h.End(step.OK)
	if len(h.sent) > 0 {
		t.Errorf("it said %+v", h.sent)
	}
}

func TestEventsOfALongHangNeverExpire(t *testing.T) {
	h := newHangingCall(t, "")
	h.pass(80 * time.Minute)
	h.End(step.OK)
	var progress []string
	for _, at := range strings.Fields("5s 10s 20s 40s 1m20s 2m40s 5m20s 10m40s 21m20s 42m40s 1h7m40s") {
		progress = append(progress, at+" cni-hung")
	}
	h.require(t, StepProgress, progress...)
	h.require(t, StepOverBudget, "30s cni-hung", "25m30s cni-hung", "50m30s cni-hung", "1h15m30s cni-hung")
	h.require(t, StepFinished, "1h20m0s cni-hung")
}

func TestOnlyTheNodeReadsTheEvidence(t *testing.T) {
	h := newHangingCall(t, "budgets: {RunPodSandbox: 3s}")
	h.pass(3 * time.Second)
	const both = "RunPodSandbox has run 3s (budget 3s): a plugin waits (cni-hung)"
	if n := h.sent[0]; n.ForPod != both+". Try: ask the operator" || n.ForNode != both+". Evidence: 977 holds /run/xtables.lock. Try: look at process 977" {
		t.Errorf("the pod reads %q, and the Node %q", n.ForPod, n.ForNode)
	}
}

func TestWarningFollowsTheCauseThatStands(t *testing.T) {
	h := newHangingCall(t, "")
	h.pass(time.Minute)
	for _, seen := range []struct {
		code  diagnose.Code
		lasts time.Duration
	}{{"disk-saturated", 2 * time.Second}, {"cni-hung", 8 * time.Second}, {diagnose.Unknown, 20 * time.Second}, {"mount-blocked", time.Minute}} {
		h.cause.Code = seen.code
		h.pass(seen.lasts)
		if got := h.alerts.Warning(h.Clock.Pod, h.Now).Cause; got != h.findings.Of(h.Clock).Cause.Code {
			t.Errorf("after %s was found, the pod's condition would say %s", seen.code, got)
		}
	}
	h.require(t, StepOverBudget, "30s cni-hung", "1m15s unknown", "1m31s mount-blocked")
}

func TestWarningWaitsBrieflyForACause(t *testing.T) {
	h := newHangingCall(t, "")
	h.cause.Code = diagnose.Unknown
	h.pass(time.Minute)
	h.cause.Code = "cni-hung"
	h.pass(time.Minute)
	h.require(t, StepOverBudget, "32s unknown", "1m1s cni-hung")
}

func TestWarningWaitsBrieflyForADeeperCause(t *testing.T) {
	for next, want := range map[diagnose.Trait]string{diagnose.Provisional: "32s", diagnose.HoldsCall: "31s"} {
		h := newHangingCall(t, "")
		h.cause = diagnose.Cause{Code: "first", Traits: diagnose.Provisional}
		h.pass(30 * time.Second)
		h.cause = diagnose.Cause{Code: "second", Traits: next}
		h.pass(time.Minute)
		h.require(t, StepOverBudget, want+" second")
	}
}

func TestStepWithoutABudgetGetsNoWarning(t *testing.T) {
	h := newHangingCall(t, "budgets: {RunPodSandbox: never}")
	h.pass(time.Hour)
	if len(h.sent) == 0 || slices.ContainsFunc(h.sent, func(n Notification) bool { return n.Reason != StepProgress }) {
		t.Errorf("it said %+v", h.sent)
	}
}

func TestAbandonedCallIsHeldOnlyOnEvidence(t *testing.T) {
	for traits, want := range map[diagnose.Trait][]string{diagnose.HoldsCall: {"12s cni-hung"}, diagnose.Symptom: nil} {
		h := newHangingCall(t, "")
		h.pass(10 * time.Second)
		h.End(step.Timeout)
		h.cause.Traits = traits
		h.pass(10 * time.Second)
		h.require(t, CallStillHeld, want...)
	}
}

func TestCauseThatEndsJustAfterTheCallDoesNotHoldIt(t *testing.T) {
	h := newHangingCall(t, "")
	h.pass(10 * time.Second)
	h.End(step.Cut)
	h.pass(time.Second)
	h.cause = diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom}
	h.pass(8 * time.Second)
	h.require(t, CallStillHeld)
}

func TestPreStopHookThatEndsWithItsGracePeriodIsReported(t *testing.T) {
	for outcome, want := range map[step.Outcome][]string{step.Error: {"7.9s hook-hung"}, step.OK: nil} {
		h := newHangingCall(t, "budgets: {PreStopHook: 8s}")
		h.cause.Code = "hook-hung"
		c := h.Clock
		c.Step = step.PreStopHook
		h.pass(7 * time.Second)
		h.Now, c.Last.Outcome = h.Now.Add(900*time.Millisecond), outcome
		h.ClockStopped(c, h.Now)
		h.require(t, StepOverBudget, want...)
	}
}

func TestEndOfAStepNamesItAsItsWarningDid(t *testing.T) {
	h := newHangingCall(t, "budgets: {KubeletWait: 3s}")
	c := h.Clock
	c.Step = step.KubeletWait
	h.pass(3 * time.Second)
	c.Step, c.Last.Outcome = step.VolumeTeardown, step.OK
	h.ClockStopped(c, h.Now)
	if n := h.sent[len(h.sent)-1]; n.Step != step.KubeletWait || n.ForPod != "KubeletWait finished after 3s" {
		t.Errorf("the end is told as %+v", n)
	}
}

func TestStepWithinItsBudgetIsNotCalledHung(t *testing.T) {
	h := newHangingCall(t, "")
	h.cause.Traits |= diagnose.Hang
	h.pass(40 * time.Second)
	h.require(t, StepProgress, "5s ", "10s ", "20s ", "40s cni-hung")
	if text := h.sent[0].ForPod; text != "RunPodSandbox has run 5s: a plugin waits" {
		t.Errorf("its first event is %q", text)
	}
}

func TestPodThatAwaitsItsRetryGetsNoNewWarning(t *testing.T) {
	h := newHangingCall(t, "")
	h.pass(time.Minute)
	h.End(step.Timeout)
	h.cause = diagnose.Cause{Code: "retry-loop", Traits: diagnose.Symptom}
	h.pass(time.Minute)
	h.require(t, StepOverBudget, "30s cni-hung")
	h.Retry()
	h.End(step.Error)
	h.pass(10 * time.Second)
	h.require(t, StepOverBudget, "30s cni-hung", "2m5.001s retry-loop")
}

func TestTimeBetweenAttemptsCountsWhileAFaultIsProven(t *testing.T) {
	for traits, want := range map[diagnose.Trait][]string{0: {"30s cni-hung"}, diagnose.Symptom: nil} {
		h := newHangingCall(t, "")
		h.cause.Traits = traits
		h.pass(2 * time.Second)
		h.End(step.Error)
		h.pass(40 * time.Second)
		h.require(t, StepOverBudget, want...)
	}
}

func TestTimeAfterAFaultHasClearedDoesNotCount(t *testing.T) {
	h := newHangingCall(t, "")
	h.End(step.Error)
	h.pass(2 * time.Second)
	h.cause = diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom}
	h.pass(40 * time.Second)
	h.require(t, StepOverBudget)
}

func TestWarningIsWordedAnewOnceForADeletion(t *testing.T) {
	h := newHangingCall(t, "")
	h.pass(time.Minute)
	h.cause.Deleting = true
	h.pass(time.Minute)
	h.require(t, StepOverBudget, "30s cni-hung", "1m1s cni-hung")
}

func TestOnlyAWastedGracePeriodIsTold(t *testing.T) {
	for traits, want := range map[diagnose.Trait][]string{diagnose.WastesGrace: {"5s cni-hung", "10s cni-hung", "20s cni-hung"}, diagnose.Benign: nil} {
		h := newHangingCall(t, "")
		h.Clock.Last.Granted, h.cause.Traits = time.Hour, diagnose.Silent|traits
		h.pass(20 * time.Second)
		h.require(t, StepProgress, want...)
	}
}

func TestPodsTakeTurnsToShowProgress(t *testing.T) {
	for pods, oldest := range map[int]time.Duration{1: 3 * time.Second, 5: 5 * time.Second, 20: 20 * time.Second} {
		h := newHangingCall(t, "budgets: {RunPodSandbox: never}")
		for id := uint64(100); id < uint64(99+pods); id++ {
			target := &step.Target{Namespace: "shop", Pod: fmt.Sprint(id), UID: fmt.Sprint(id)}
			h.Timeline.Apply(step.Change{Key: step.CallKey{ID: id}, Call: step.Call{ID: id, Method: step.RunPodSandbox, Target: target}, At: h.Now})
		}
		for done := range int64(100) {
			h.cause.Progress = &diagnose.Progress{Done: done}
			h.pass(time.Second)
		}
		last := map[string]time.Duration{}
		for i, n := range h.sent {
			if at, shown := last[n.Pod.UID]; shown && h.times[i]-at > oldest || i > 0 && h.times[i]-h.times[i-1] < time.Second {
				t.Fatalf("of %d pods, %s was shown at %v and then at %v", pods, n.Pod, at, h.times[i])
			}
			last[n.Pod.UID] = h.times[i]
		}
		if len(last) != pods {
			t.Errorf("%d of %d pods were shown", len(last), pods)
		}
	}
}

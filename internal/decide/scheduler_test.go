package decide

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// inspect carries out an inspection with that cost, if one is due.
func (c *testCall) inspect(s *Scheduler, findings *Findings, cost time.Duration) (clocks []*timeline.Clock, ok bool) {
	if clocks, ok = s.Begin(c.Timeline, findings, false, c.Now); ok {
		began := s.End(cost)
		for _, clock := range clocks {
			findings.Note(clock, evidence.Snapshot{Subject: c.Timeline.Subject(clock)}, diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom}, began)
		}
	}
	return clocks, ok
}

// schedule returns the ages at which a hanging call is inspected, if each inspection has that cost.
func schedule(t *testing.T, configText string, cost, until time.Duration) (ages []time.Duration) {
	call := beginCall(t, configText, step.RunPodSandbox)
	s, findings := Scheduler{began: call.Now}, NewFindings()
	for ; call.Now.Sub(call.Began) <= until; call.Pass(100 * time.Millisecond) {
		if clocks, _ := call.inspect(&s, findings, cost); len(clocks) > 0 {
			ages = append(ages, call.Now.Sub(call.Began))
		}
	}
	return ages
}

func between(ages []time.Duration, from, to time.Duration) int {
	return len(slices.DeleteFunc(slices.Clone(ages), func(age time.Duration) bool { return age < from || age > to }))
}

func TestHealthyStepIsNeverInspected(t *testing.T) {
	if ages := schedule(t, "", 0, 5*time.Second); !slices.Equal(ages, []time.Duration{5 * time.Second}) { // as the manual says
		t.Errorf("it is inspected at %v", ages)
	}
}

func TestInspectionsStayWithinTheirShareOfACore(t *testing.T) {
	const cost, long = 200 * time.Millisecond, 10 * time.Minute
	ages := schedule(t, "budgets: {RunPodSandbox: never}", cost, long)
	for i := 1; i < len(ages); i++ {
		if gap := ages[i] - ages[i-1]; cost.Seconds()/gap.Seconds() > share[Routine] || gap > maxGap {
			t.Fatalf("the inspection at %s came %s after the one before", ages[i], gap)
		}
	}
	if len(ages) < int(long/maxGap)-1 {
		t.Errorf("there were only %d inspections", len(ages))
	}
}

func TestCostlyInspectionsStillComeInTimeForAReport(t *testing.T) {
	for text, due := range map[string]time.Duration{
		"budgets: {RunPodSandbox: 1m}": time.Minute,
		"{budgets: {RunPodSandbox: 10s}, enforce: {deadlines: {RunPodSandbox: 2m}}}": 2 * time.Minute,
	} {
		if ages := schedule(t, text, 200*time.Millisecond, 3*time.Minute); between(ages, due-Lead, due) < 3 {
			t.Errorf("%s: it is inspected at %v", text, ages)
		}
	}
}

func TestQuestionWaitsForNothingButTheRunningInspection(t *testing.T) {
	call := beginCall(t, "", step.RunPodSandbox)
	s, findings := Scheduler{}, NewFindings()
	s.Begin(call.Timeline, findings, false, call.Now)
	s.Request(Asked)
	if _, ok := s.Begin(call.Timeline, findings, false, call.Now); ok {
		t.Error("two inspections run at once")
	}
	s.End(time.Second)
	if clocks, _ := s.Begin(call.Timeline, findings, false, call.Now); len(clocks) != 1 {
		t.Errorf("%d steps are inspected", len(clocks))
	}
}

func TestPullIsInspectedSteadilyWhileItMovesOrMayBeCut(t *testing.T) {
	for _, c := range []struct {
		config  string
		stalled bool
		gap     time.Duration
	}{{"", false, progressGap}, {"", true, maxGap}, {"enforce: {pullStall: 1h}", true, progressGap}} {
		call := beginCall(t, c.config, step.PullImage)
		s, findings := Scheduler{}, NewFindings()
		var ages []time.Duration
		for ; call.Now.Sub(call.Began) < 10*time.Minute; call.Pass(time.Second) {
			if _, ok := call.inspect(&s, findings, 0); ok {
				call.Timeline.Observe(call.Clock, evidence.Activity{Explained: true, Stalled: c.stalled}, call.Now)
				ages = append(ages, call.Now.Sub(call.Began))
			}
		}
		if gap := ages[len(ages)-1] - ages[len(ages)-2]; gap != c.gap {
			t.Errorf("%+v: it is inspected every %s", c, gap)
		}
	}
}

func TestBackOffIsInspectedOnlyWithTheIdleNode(t *testing.T) {
	call := beginCall(t, "", step.PullImage)
	call.End(step.Timeout)
	call.Pass(2 * FirstAfter)
	call.Timeline.Observe(call.Clock, evidence.Activity{Explained: true, Expected: true}, call.Now)
	s, findings := Scheduler{}, NewFindings()
	inspections := 0
	for range 2*idleGap/time.Second + 1 {
		if _, ok := call.inspect(&s, findings, 0); ok {
			inspections++
		}
		call.Pass(time.Second)
	}
	if inspections != 3 {
		t.Errorf("there were %d inspections", inspections)
	}
}

func TestPollLetsTheObserverRestUntilOneReadBeforeItsFirstInspection(t *testing.T) {
	for text, first := range map[string]time.Duration{"": FirstAfter, "budgets: {defaultCall: 5s}": 5*time.Second - Lead} {
		call := beginCall(t, text, "ContainerStatus")
		for awaitsNothing(call.Clock, call.Now) && call.Now.Sub(call.Began) < time.Minute {
			call.Pass(100 * time.Millisecond)
		}
		if rested := call.Now.Sub(call.Began); rested != first-step.RestPace {
			t.Errorf("with config %q it rests for %s", text, rested)
		}
	}
	if call := beginCall(t, "", step.StartContainer); awaitsNothing(call.Clock, call.Now) {
		t.Error("it rests while a pod starts")
	}
}

func TestKnownFaultIsOnlyChecked(t *testing.T) {
	call := beginCall(t, "budgets: {RunPodSandbox: 2m}", step.RunPodSandbox)
	s, findings := Scheduler{began: call.Now}, NewFindings()
	var ages []time.Duration
	for ; call.Now.Sub(call.Began) < 10*time.Minute; call.Pass(100 * time.Millisecond) {
		if _, ok := s.Begin(call.Timeline, findings, false, call.Now); ok {
			findings.Note(call.Clock, evidence.Snapshot{}, diagnose.Cause{Code: "cni-hung"}, s.End(0))
			ages = append(ages, call.Now.Sub(call.Began))
		}
	}
	if between(ages, 2*time.Minute-Lead, 2*time.Minute+Lead) != 1 || len(ages) > 36 {
		t.Errorf("it is inspected at %v", ages)
	}
}

func TestBusyNodeIsLeftAloneUntilAPodPassesItsBudget(t *testing.T) {
	for _, othersPass := range []bool{true, false} {
		call := beginCall(t, "", step.RunPodSandbox)
		for id := uint64(100); id < 150; id++ {
			target := &step.Target{Namespace: "shop", Pod: fmt.Sprint(id), UID: fmt.Sprint(id)}
			call.Timeline.Apply(step.Change{Key: step.CallKey{ID: id}, Call: step.Call{ID: id, Method: step.RunPodSandbox, Target: target}, At: call.Now.Add(15 * time.Second)})
		}
		s, findings, others := Scheduler{began: call.Now}, NewFindings(), 0
		var ages []time.Duration
		for call.Pass(15 * time.Second); call.Now.Sub(call.Began) < 40*time.Second; call.Pass(100 * time.Millisecond) {
			if othersPass {
				s.StepEnded(&timeline.Step{Name: step.RunPodSandbox, Outcome: step.OK, End: call.Now})
			}
			clocks, _ := call.inspect(&s, findings, 0)
			if others += len(clocks); slices.Contains(clocks, call.Clock) {
				ages, others = append(ages, call.Now.Sub(call.Began)), others-1
			}
		}
		if between(ages, 30*time.Second, 39*time.Second) < 3 && othersPass || (others <= oldestFew) != othersPass || (between(ages, 0, 30*time.Second-1) <= 1) != othersPass {
			t.Errorf("others pass: %t; the pod that hangs is inspected at %v, and the others %d times", othersPass, ages, others)
		}
	}
}

func TestBusyNodeHasAWaitInspectedByTheBudgetOfTheCallThatItMayBe(t *testing.T) {
	call := beginCall(t, "", step.RunPodSandbox)
	call.Timeline.SetSources(timeline.Sources{API: true})
	call.Timeline.SetPod(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "unseen", UID: "unseen", CreationTimestamp: metav1.NewTime(call.Now)},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app"}}},
	}, call.Now)
	call.Timeline.SetLists(nil, call.Now, call.Now)
	call.Pass(time.Second)
	clocks := slices.Collect(call.Timeline.Clocks())
	wait := clocks[slices.IndexFunc(clocks, (*timeline.Clock).IsWait)]
	budget := step.RunPodSandbox.Row().Budget
	missed := Finding{At: wait.Since.Add(FirstAfter), Cause: &diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom}}
	for age, want := range map[time.Duration]Priority{budget: None, budget + FirstAfter: Urgent} {
		for _, f := range []Finding{{}, missed} {
			if got := busyPriority(wait, f, oldestFew, wait.Since.Add(age)); got != want {
				t.Errorf("after %s in %s, last inspected at %v, the priority is %d, want %d", age, wait.Step, f.At, got, want)
			}
		}
	}
	wait.Last.SandboxID = "s"
	if got := busyPriority(wait, Finding{}, oldestFew, wait.Since.Add(step.DefaultCallBudget+FirstAfter)); got != Urgent {
		t.Errorf("with a sandbox it may be in CreateContainer, yet the priority is %d", got)
	}
}

func TestHangLetsTheObserverRestExceptAroundWhatIsDue(t *testing.T) {
	call := beginCall(t, "{budgets: {RunPodSandbox: 1m}, enforce: {deadlines: {RunPodSandbox: 2m}}}", step.RunPodSandbox)
	s, findings := Scheduler{began: call.Now}, NewFindings()
	health := NewHealth(call.Timeline, findings)
	var rested []time.Duration
	for ; call.Now.Sub(call.Began) < 3*time.Minute; call.Pass(time.Second) {
		if call.inspect(&s, findings, 0); health.Steady(call.Now) {
			rested = append(rested, call.Now.Sub(call.Began))
		}
	}
	for _, due := range []time.Duration{FirstAfter, time.Minute, 2 * time.Minute} {
		if between(rested, due-Lead-step.RestPace/2, due+followUp) > 0 {
			t.Errorf("it rests around %s: %v", due, rested)
		}
	}
	if len(rested) < 140 {
		t.Errorf("it rests for only %d of 180 seconds", len(rested))
	}

	pull := beginCall(t, "", step.PullImage)
	for health = NewHealth(pull.Timeline, findings); pull.Now.Sub(pull.Began) < time.Minute; pull.Pass(time.Second) {
		if pull.inspect(&Scheduler{}, findings, 0); health.Steady(pull.Now) {
			t.Fatal("it rests while a pull moves")
		}
	}
}

package decide

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// The traits are those that the rules give.
var (
	cniHung       = diagnose.Cause{Code: "cni-hung", Traits: diagnose.HoldsCall | diagnose.Hang, Summary: "it is so"}
	mountBlocked  = diagnose.Cause{Code: "mount-blocked", Traits: diagnose.HoldsCall}
	hookHung      = diagnose.Cause{Code: "hook-hung", Traits: diagnose.Workload | diagnose.Hang}
	pullSlow      = diagnose.Cause{Code: "pull-slow"}
	pullStalled   = diagnose.Cause{Code: "pull-stalled", Traits: diagnose.Stalled}
	stepFailed    = diagnose.Cause{Code: "step-failed", Traits: diagnose.Silent | diagnose.Symptom}
	cutByDeadline = diagnose.Cause{Code: "cut-by-deadline", Traits: diagnose.Symptom}
)

var noCause = diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom}

// watched is a call that is inspected every second.
type watched struct {
	*testCall
	findings *Findings
}

func watch(t *testing.T, method step.Name) watched {
	return watched{beginCall(t, "", method), NewFindings()}
}

// find has each of so many inspections find the cause, and requires the codes that stand, each named once in a row.
func (w watched) find(t *testing.T, found diagnose.Cause, inspections int, want ...diagnose.Code) diagnose.Cause {
	t.Helper()
	var got []diagnose.Code
	for range inspections {
		w.Pass(time.Second)
		got = append(got, w.findings.Note(w.Clock, evidence.Snapshot{}, found, w.Now).Cause.Code)
	}
	if !slices.Equal(slices.Compact(slices.Clone(got)), want) {
		t.Errorf("while %s is found, the causes are %s; want %s", found.Code, got, want)
	}
	return *w.findings.Of(w.Clock).Cause
}

func TestAttemptIsRememberedByWhatTookItsTime(t *testing.T) {
	for began, want := range map[time.Duration]bool{0: true, 4900 * time.Millisecond: false} {
		w := watch(t, step.RunPodSandbox)
		attempt, pull := w.Clock.Last, pullSlow
		pull.Since = w.Began.Add(began)
		w.Pass(4 * time.Second)
		w.find(t, pull, 1, "pull-slow")
		w.End(step.OK)
		if got := w.findings.StepEnded(attempt); (got != nil) != want {
			t.Errorf("a sandbox took 5s, and its pull began after %s: the cause is %+v", began, got)
		}
	}
}

func TestRetryThatSucceedsAtOnceHasNoCause(t *testing.T) {
	w := watch(t, step.RunPodSandbox)
	w.find(t, mountBlocked, 40, "mount-blocked")
	w.End(step.Timeout)
	w.Retry()
	retry := w.Clock.Last
	w.find(t, noCause, 1, "mount-blocked")
	if got := w.findings.StepEnded(retry); got != nil {
		t.Errorf("its cause is %+v", got)
	}
}

func TestCauseLastsUntilTheNextAttemptCouldHaveShownIt(t *testing.T) {
	w := watch(t, step.RunPodSandbox)
	hung := cniHung
	hung.Advice, hung.OperatorAdvice, hung.Command = "ask the node's operator to check the plugin", "end it (on the node): kill 7", "kill 7"
	w.find(t, hung, 3, "cni-hung")
	w.End(step.Cut)
	past := w.find(t, cutByDeadline, 14, "cni-hung")
	if past.Summary != "it is so; that was in an earlier attempt, which crilens cut" || past.Command != "" || strings.Contains(past.AdviceForOperator(), "kill") {
		t.Errorf("between the attempts the cause is %+v", past)
	}
	w.Retry()
	w.find(t, noCause, 2, "cni-hung")
	if again := w.find(t, hung, 1, "cni-hung"); again.Command != "kill 7" {
		t.Errorf("proven again, the cause is %+v", again)
	}
	w.End(step.Timeout)
	w.Retry()
	w.find(t, noCause, 12, "cni-hung", diagnose.Unknown)
}

func TestAttemptThatFailsOtherwiseEndsTheCause(t *testing.T) {
	w := watch(t, step.RunPodSandbox)
	w.find(t, cniHung, 3, "cni-hung")
	w.End(step.Timeout)
	w.Retry()
	w.End(step.Error)
	w.find(t, stepFailed, 6, "cni-hung", "step-failed")
}

func TestFailingCallIsNotUnknownAsItsRetryBegins(t *testing.T) {
	w := watch(t, step.RunPodSandbox)
	w.End(step.Error)
	w.find(t, stepFailed, 10, "step-failed")
	w.Retry()
	w.find(t, noCause, 3, "step-failed")
	w.find(t, noCause, 3, "step-failed", diagnose.Unknown)
}

func TestPullStaysStalledUntilARetryMoves(t *testing.T) {
	at := func(c diagnose.Cause, done int64) diagnose.Cause {
		c.Progress = &diagnose.Progress{Done: done, Total: 100}
		return c
	}
	backOff := cutByDeadline
	backOff.Traits |= diagnose.Silent
	w := watch(t, step.PullImage)
	for range 3 {
		w.find(t, at(pullStalled, 50), 1, "pull-stalled")
		w.End(step.Cut)
		w.find(t, backOff, 20, "pull-stalled")
		w.Retry()
		w.find(t, at(pullSlow, 50), 25, "pull-stalled")
	}
	for done := range int64(4) {
		w.find(t, at(pullSlow, 51+done), 1, "pull-stalled")
	}
	w.find(t, at(pullSlow, 60), 1, "pull-slow")
	w.End(step.Cut)
	w.find(t, backOff, 1, "cut-by-deadline") // a pull that moved was at no fault
}

func TestStopThatRanOutItsGracePeriodKeepsItsCause(t *testing.T) {
	for _, c := range []struct {
		took   time.Duration
		during diagnose.Code
		says   string
	}{
		{29 * time.Second, "draining", ""},
		{30 * time.Second, "draining", "it handled SIGTERM, but ran out of time"},
		{30 * time.Second, "sigterm-ignored", "it does not handle SIGTERM"},
		{30 * time.Second, "cgroup-frozen", "until then, it is frozen"},
		{30 * time.Second, diagnose.Unknown, "did not exit within its grace period of 30s"},
	} {
		call, findings := beginCall(t, "", step.StopContainer), NewFindings()
		call.Clock.Last.Granted = 30 * time.Second
		call.OnStepEnded = func(s *timeline.Step) { findings.StepEnded(s) }
		findings.Note(call.Clock, evidence.Snapshot{}, diagnose.Cause{Code: c.during, Summary: "it is frozen"}, call.Now)
		call.Pass(c.took)
		call.End(step.OK)
		killed := findings.Killed(call.Clock.Pod)
		if (killed == nil) != (c.says == "") || killed != nil && (killed.Code != c.during || !strings.Contains(killed.Summary, c.says)) {
			t.Errorf("%+v: it is remembered as %+v", c, killed)
		}
	}
}

func TestCauseChangesWithTheEvidenceAndNotWithOneSample(t *testing.T) {
	mount, hook := mountBlocked, hookHung
	for gap, want := range map[time.Duration]string{time.Second: "hmmmmmmmmh", 10 * time.Second: "hmmmmmmhhh"} {
		call, findings := beginCall(t, "", step.RunPodSandbox), NewFindings()
		var got []string
		for _, found := range []diagnose.Cause{hook, mount, hook, hook, mount, hook, hook, hook, hook, hook} {
			call.Pass(gap)
			got = append(got, string(findings.Note(call.Clock, evidence.Snapshot{}, found, call.Now).Cause.Code[0]))
		}
		if text := strings.Join(got, ""); text != want {
			t.Errorf("with an inspection every %s, the causes are %s", gap, text)
		}
	}
}

func TestCauseOfAWaitStaysWhileTheKubeletBacksOff(t *testing.T) {
	hung := diagnose.Cause{Code: "csi-hung", Volume: "data", RetriedWithin: 134 * time.Second}
	for _, test := range []struct {
		pause   time.Duration
		awaited string
		want    diagnose.Code
	}{{2 * time.Minute, "data", "csi-hung"}, {3 * time.Minute, "data", "volume-not-ready"}, {5 * time.Second, "tls", "volume-not-ready"}} {
		findings, wait, began := NewFindings(), &timeline.Clock{Last: &timeline.Step{}}, time.Unix(1000, 0)
		findings.Note(wait, evidence.Snapshot{}, hung, began)
		for _, at := range []time.Duration{test.pause - holdFor, test.pause - holdFor, test.pause} {
			findings.Note(wait, evidence.Snapshot{}, diagnose.Cause{Code: "volume-not-ready", Volume: test.awaited}, began.Add(at))
		}
		if got := findings.Of(wait).Cause.Code; got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}

func TestInspectionDuringTheKillLeavesTheStopItsCause(t *testing.T) {
	call, findings := beginCall(t, "", step.StopContainer), NewFindings()
	call.Clock.Last.Granted = 30 * time.Second
	call.OnStepEnded = func(s *timeline.Step) { findings.StepEnded(s) }
	findings.Note(call.Clock, evidence.Snapshot{}, diagnose.Cause{Code: "draining", Traits: diagnose.Silent, Step: step.StopContainer}, call.Now)
	call.Pass(30 * time.Second)
	findings.Note(call.Clock, evidence.Snapshot{}, diagnose.Cause{Code: diagnose.Unknown, Traits: diagnose.Symptom}, call.Now)
	call.End(step.OK)
	if killed := findings.Killed(call.Clock.Pod); killed == nil || killed.Code != "draining" {
		t.Errorf("it is remembered as %+v", killed)
	}
}

package diagnose

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

// proveStepFailed explains the time from a failed call until the kubelet's next try shows something.
func proveStepFailed(s evidence.Snapshot) (Cause, bool) {
	f, pod := s.Failure, s.InRuntime()
	// Where the call was not seen, the pod's status tells of this one failure.
	if reason, ok := waitingFor(s, "CreateContainerError"); ok && f.Step == "" && s.Step == step.KubeletWait && s.MayHide(step.CreateContainer) {
		if _, understood := errorInStatus(s); understood {
			return withError(s, Cause{Summary: "CreateContainer failed, and the kubelet will try again", Evidence: kubeletSays(s, reason)}, ""), true
		}
	}
	if f.Outcome != step.Error || !f.Step.Is(step.Retried) || !afterFailure(s, evidence.RetryWindow) && !justRetried(s) {
		return Cause{}, false
	}
	// Under restartPolicy Never the kubelet makes no new sandbox once a container exists.
	if f.Step.Is(step.Starts) && s.API != nil && s.API.Spec.RestartPolicy == corev1.RestartPolicyNever && len(pod.Containers) > 0 && !pod.Alive() {
		return Cause{}, false
	}
	next := cmp.Or(when(justRetried(s), "is trying"), "will try")
	return withError(s, Cause{
		Summary:  fmt.Sprintf("%s failed, and the kubelet %s again", f.Step, next),
		Advice:   "wait for the next attempt; if the error comes back, act on it",
		Command:  podEvents(s),
		Evidence: []Fact{failureFact(s)},
	}, f.Error), true
}

// afterFailure reports whether the pod has done nothing since its failure, which was at most that long ago. A failure to
// start no longer matters to a pod that is deleted.
func afterFailure(s evidence.Snapshot, within time.Duration) bool {
	f := s.Failure
	return s.Call.IsZero() && (s.Step == f.Step || s.Step == step.KubeletWait) && s.Node.Now.Sub(f.At) < within &&
		(!s.Deleting || !f.Step.Is(step.Starts))
}

// justRetried reports whether the call that failed is being made again, and is too young to show that it fares better.
func justRetried(s evidence.Snapshot) bool {
	return s.Step == s.Failure.Step && !s.Call.IsZero() && s.Node.Now.Sub(s.Call) < ProvenWithin
}

// keepsFailing reports whether the step's attempts fail alike, and any that is in flight may yet do the same.
func keepsFailing(s evidence.Snapshot) bool {
	return s.Repeats >= evidence.LoopsAfter && !outlivesFailure(s)
}

// outlivesFailure reports whether the attempt in flight has run for well longer than the last took to fail.
func outlivesFailure(s evidence.Snapshot) bool {
	return !s.Call.IsZero() && s.Node.Now.Sub(s.Call) > s.Failure.Took+ProvenWithin
}

func failureFact(s evidence.Snapshot) Fact {
	f := s.Failure
	return Fact{Text: fmt.Sprintf("%s failed %s ago: %s", f.Step, safetext.Duration(s.Node.Now.Sub(f.At)), f.Error)}
}

// maxQuoted leaves room in an event for the rest of its message.
const maxQuoted = 240

// proveRetryLoop explains a step whose attempts all fail alike. It comes last, as the error is often a mere symptom.
func proveRetryLoop(s evidence.Snapshot) (Cause, bool) {
	if !keepsFailing(s) || s.LastError == "" {
		return Cause{}, false
	}
	failure := safetext.Message(s.LastError)
	cause := Cause{
		Summary:  fmt.Sprintf("the call has failed %d times in a row", s.Repeats),
		Advice:   "act on the error; the kubelet keeps trying, and the pod goes on once the call succeeds",
		Command:  podEvents(s),
		Evidence: []Fact{{Text: fmt.Sprintf("the last %d attempts failed with: %s", s.Repeats, failure)}},
	}
	if s.ErrorClass == step.NameReserved {
		return refusedRetries(s, cause), true
	}
	return withError(s, cause, failure), true
}

// quoteForPod makes a runtime's error fit for a summary, which the pod's users read: it keeps only recognised words, so
// the error itself belongs in the evidence. A long one loses its outer clauses: each layer of the runtime
// wraps the error of the one below, so the reason comes last.
func quoteForPod(failure string) string {
	text := redact.ForPod(failure)
	for len(text) > maxQuoted {
		_, inner, wrapped := strings.Cut(strings.TrimPrefix(text, "…: "), ": ")
		if !wrapped {
			break
		}
		text = "…: " + inner
	}
	return safetext.Line(text, maxQuoted)
}

// proveCutByDeadline explains a back-off that crilens itself brought about.
func proveCutByDeadline(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	if f.Outcome != step.Cut || !afterFailure(s, longestBackOff) || awaitsPull(s) {
		return Cause{}, false
	}
	cause := Cause{
		// The error is crilens's own, and written for the pod's users.
		Summary:        "the kubelet is backing off, because " + f.Error,
		Advice:         "mend what made the step slow; if it needs that long, ask the node's operator for a longer deadline",
		OperatorAdvice: "mend what made the step slow, or give it longer under enforce in the configuration",
		Command:        "crilens config",
		Evidence:       []Fact{failureFact(s)},
	}
	// Any other step is tried again within seconds, and is no less stuck meanwhile.
	if s.Step == step.KubeletWait || s.Step == step.PullImage {
		cause.Traits = Silent
	}
	return cause, true
}

package assess

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// warningLife is a little more than the longest that crilens goes without repeating a warning that still holds.
const warningLife = 30 * time.Minute

// A warning is what a node's crilens has said of a step. The step is empty if only the message is known.
type warning struct {
	message string
	written time.Time
	pod     view.Pod
}

// warningOf makes the fields of an event safe to print.
func warningOf(e *corev1.Event, w kube.Warning) warning {
	const maxAdvice = 2 * safetext.MaxMessage // it ends in a command
	cause := &view.Cause{Code: view.Code(safetext.Name(w.Code)), Summary: safetext.Message(w.Summary), Advice: safetext.Line(w.Advice, maxAdvice)}
	if strings.HasSuffix(cause.Advice, w.Command) { // one that is shortened or mended would be another command
		cause.Command = w.Command
	} else {
		cause.Advice = safetext.Message(strings.TrimSuffix(w.Advice, w.Command))
	}
	for _, text := range w.Evidence {
		cause.Evidence = append(cause.Evidence, fact(text))
	}
	return warning{safetext.Message(e.Message), LastSeen(e), view.Pod{
		Step: step.Name(safetext.Name(w.Step)), Container: safetext.Name(w.Container), Since: w.Since, StartUnknown: w.StartUnknown,
		Attempts: w.Attempts, BudgetSeconds: w.BudgetSeconds, Cause: cause, Progress: w.Progress,
	}}
}

// conditionWarning reads the pod's condition PodStuck, with the fields of the event that has the same message.
// ok is false if there is none, or if the pod's status contradicts it.
func (o Objects) conditionWarning(pod *corev1.Pod) (w warning, ok bool) {
	stuck := kube.PodStuckOf(pod)
	if stuck.Status != corev1.ConditionTrue {
		return warning{}, false
	}
	w = warning{message: safetext.Message(stuck.Message), written: stuck.LastTransitionTime.Time}
	w.pod = view.Pod{Since: w.written, StartUnknown: true, Cause: &view.Cause{Code: view.Code(kube.CauseCode(stuck.Reason)), Summary: w.message}}
	for _, e := range o.Events[EventUID(pod)] {
		if fields, ok := kube.WarningOf(e); ok && e.Message == stuck.Message {
			w = warningOf(e, fields)
		}
	}
	return w, !w.contradictedBy(pod)
}

// eventWarning finds the newest warning if it still holds, for a crilens that writes no condition.
func (o Objects) eventWarning(pod *corev1.Pod) (warning, bool) {
	by := func(reasons ...string) *corev1.Event {
		return latest(o.Events[EventUID(pod)], func(e *corev1.Event) bool {
			return e.Source.Component == kube.Component && slices.Contains(reasons, e.Reason)
		})
	}
	warned, finished := by("StepOverBudget", "StatusMismatch"), by("StepFinished")
	if warned == nil || kube.PodStuckOf(pod).Type != "" || o.Now.Sub(LastSeen(warned)) > warningLife ||
		finished != nil && !LastSeen(finished).Before(LastSeen(warned)) {
		return warning{}, false
	}
	fields, ok := kube.WarningOf(warned)
	w, withdrawn := warningOf(warned, fields), fields.SetsPodStuck && !kube.GatedOnPodStuck(pod)
	return w, ok && !withdrawn && !w.contradictedBy(pod)
}

// progress is the step of which the node's crilens has last told, unless the pod has moved on since. A step that goes on
// is told of again by the time it has run twice as long.
func (o Objects) progress(pod *corev1.Pod) (view.Pod, bool) {
	e := cmp.Or(latest(o.Events[EventUID(pod)], func(e *corev1.Event) bool { return e.Type == corev1.EventTypeNormal }), &corev1.Event{})
	fields, ok := kube.WarningOf(e)
	w := warningOf(e, fields)
	if !ok || w.written.Before(waitingSince(pod)) && !w.pod.Step.Is(step.HoldsDeletion) || o.Now.Sub(w.written) > w.written.Sub(w.pod.Since)+time.Minute || w.contradictedBy(pod) {
		return view.Pod{}, false
	}
	w.pod.Doing, w.pod.Cause = w.pod.Cause.Summary, nil
	return w.pod, true
}

// SlowSteps returns the steps of which the events have warnings, in the order of those.
func SlowSteps(events []*corev1.Event) (steps []view.SlowStep) {
	steps, last := []view.SlowStep{}, map[types.UID]int{}
	for _, e := range events {
		fields, ok := kube.WarningOf(e)
		w, pod := warningOf(e, fields).pod, e.InvolvedObject
		i, warned := last[pod.UID]
		if ok && e.Type == corev1.EventTypeWarning {
			if !warned || steps[i].Outcome != "" || steps[i].Step != w.Step || steps[i].Container != w.Container || steps[i].End().Before(w.Since) {
				i, steps = len(steps), append(steps, view.SlowStep{})
			}
			last[pod.UID], steps[i] = i, view.SlowStep{
				Ref: view.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}, Node: e.Source.Host, Source: view.API, Step: w.Step, Container: w.Container,
				Since: w.Since, StartUnknown: w.StartUnknown, Attempts: w.Attempts, BudgetSeconds: w.BudgetSeconds, Cause: view.Cause{Code: w.Cause.Code, Summary: w.Cause.Summary},
			}
		} else if !warned || steps[i].Outcome != "" || e.Source.Component != kube.Component || e.Reason != "StepFinished" && fields.Step != string(steps[i].Step) {
			continue
		}
		steps[i].Seconds = max(LastSeen(e).Sub(steps[i].Since).Round(time.Second).Seconds(), steps[i].BudgetSeconds)
		if e.Reason == "StepFinished" {
			steps[i].Outcome = step.OK
			if _, outcome, failed := strings.Cut(e.Message, "with the outcome "); failed {
				steps[i].Outcome = step.Outcome(safetext.Name(strings.Trim(outcome, `"`)))
			}
		}
	}
	return steps
}

// explainsSilence reports whether the warning is better news than that the kubelet has been silent since that time.
func (w warning) explainsSilence(since time.Time) bool {
	return w.written.After(since) || w.pod.Cause.Code == kubeletDisconnected || w.pod.Cause.Code == "kubelet-stalled"
}

// AddEvidence gives a pod's cause the evidence and the advice that crilens has put in an event of the pod's Node.
func AddEvidence(pod *view.ClusterPod, nodeEvents []*corev1.Event) {
	for _, e := range slices.Backward(nodeEvents) {
		fields, ok := kube.WarningOf(e)
		w := warningOf(e, fields)
		if ok && fields.PodUID == pod.Ref.UID && w.pod.Step == pod.Step && w.pod.Cause.Summary == pod.Cause.Summary && w.written.After(pod.Since) {
			pod.Cause = w.pod.Cause
			return
		}
	}
}

package assess

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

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
		Attempts: w.Attempts, BudgetSeconds: w.BudgetSeconds, Cause: cause,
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

// progress is what the node's crilens has last said of a step that is within its budget, unless the pod has moved on since.
func (o Objects) progress(pod *corev1.Pod) string {
	e := latest(o.Events[EventUID(pod)], func(e *corev1.Event) bool { return e.Type == corev1.EventTypeNormal })
	if e == nil || e.Source.Component != kube.Component || e.Reason != "StepProgress" || LastSeen(e).Before(waitingSince(pod)) {
		return ""
	}
	return safetext.Line(safetext.Duration(max(o.Now.Sub(LastSeen(e)), 0).Round(time.Second))+" ago, crilens said: "+e.Message, 2*safetext.MaxMessage)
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

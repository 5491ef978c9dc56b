package assess

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

const (
	fromAnywhere = " (from anywhere): "
	onTheNode    = " (on the node): "
	// warningLife is a little more than the longest that crilens goes without repeating a warning that still holds.
	warningLife = 30 * time.Minute
)

// warningText is how package alert words a step that is over its budget, for the pod and for the node.
var warningText = regexp.MustCompile(`^(?P<step>\S+)(?: for container (?P<container>\S+))? has (?:run|kept failing for) ` +
	`(?P<atLeast>at least )?(?P<lasted>\S+)(?: over (?P<attempts>\d+) attempts)? \(budget (?P<budget>\S+)\): ` +
	`(?P<summary>.*?) \((?P<code>[a-z]+(?:-[a-z]+)*)\)(?:\. Evidence: (?P<evidence>.*?))?(?:\. Try: (?P<advice>.*))?$`)

// A warning is what a node's crilens has said of a step.
type warning struct {
	message string
	written time.Time
	pod     view.Pod
}

// parseWarning reads a message that was written at that time. ok is false for a wording that it does not know.
func parseWarning(message string, written time.Time) (w warning, ok bool) {
	w = warning{message: safetext.Message(message), written: written}
	match := warningText.FindStringSubmatch(w.message)
	if match == nil {
		return w, false
	}
	part := func(name string) string { return match[warningText.SubexpIndex(name)] }
	// A part that is absent or no number stays zero.
	lasted, _ := time.ParseDuration(part("lasted"))
	budget, _ := time.ParseDuration(part("budget"))
	attempts, _ := strconv.Atoi(part("attempts"))

	cause := &view.Cause{Code: view.Code(part("code")), Summary: part("summary"), Advice: part("advice")}
	for text := range strings.SplitSeq(part("evidence"), "; ") {
		if text != "" {
			cause.Evidence = append(cause.Evidence, fact(text))
		}
	}
	for _, where := range []string{fromAnywhere, onTheNode} {
		advice, command, found := strings.Cut(cause.Advice, where)
		switch {
		case found && strings.HasSuffix(command, "…"):
			cause.Advice = advice // a command that is cut short would be another command
		case found:
			cause.Command = command
		}
	}
	w.pod = view.Pod{
		Step: step.Name(part("step")), Container: part("container"), Since: written.Add(-lasted), StartUnknown: part("atLeast") != "" || attempts > 1,
		Attempts: attempts, BudgetSeconds: budget.Seconds(), Cause: cause,
	}
	return w, true
}

// conditionWarning reads the pod's condition PodStuck. Only the event with the same message tells when that was written.
// ok is false if there is none, or if the pod's status contradicts it.
func conditionWarning(pod *corev1.Pod, events []*corev1.Event) (w warning, ok bool) {
	stuck := kube.PodStuckOf(pod)
	if stuck.Status != corev1.ConditionTrue {
		return warning{}, false
	}
	written := stuck.LastTransitionTime.Time
	event := latest(events, func(e *corev1.Event) bool { return e.Source.Component == component && e.Message == stuck.Message })
	if event != nil {
		written = LastSeen(event)
	}
	w, ok = parseWarning(stuck.Message, written)
	if !ok {
		w.pod.Cause = &view.Cause{Code: view.Code(kube.CauseCode(stuck.Reason)), Summary: w.message}
	}
	// The condition came when the budget ran out, and its message may be much later.
	passed := stuck.LastTransitionTime.Add(-time.Duration(w.pod.BudgetSeconds * float64(time.Second)))
	if !ok || event == nil && passed.Sub(w.pod.Since) > 5*time.Second {
		w.pod.Since, w.pod.StartUnknown = passed, true
	}
	return w, !w.contradictedBy(pod)
}

// eventWarning finds the newest warning if it still holds, for a crilens that writes no condition.
func (o Objects) eventWarning(pod *corev1.Pod, events []*corev1.Event) (warning, bool) {
	by := func(reasons ...string) *corev1.Event {
		return latest(events, func(e *corev1.Event) bool {
			return e.Source.Component == component && slices.Contains(reasons, e.Reason)
		})
	}
	warned, finished := by("StepOverBudget", "StatusMismatch"), by("StepFinished")
	if warned == nil || kube.PodStuckOf(pod).Type != "" || o.Now.Sub(LastSeen(warned)) > warningLife ||
		finished != nil && !LastSeen(finished).Before(LastSeen(warned)) {
		return warning{}, false
	}
	w, ok := parseWarning(warned.Message, LastSeen(warned))
	return w, ok && !w.contradictedBy(pod)
}

// explainsSilence reports whether the warning is better news than that the kubelet has been silent since that time.
func (w warning) explainsSilence(since time.Time) bool {
	return w.written.After(since) || w.pod.Cause.Code == kubeletDisconnected || w.pod.Cause.Code == "kubelet-stalled"
}

// AddEvidence gives a pod's cause the evidence and the advice that crilens has put in an event of the pod's Node.
func AddEvidence(pod *view.ClusterPod, nodeEvents []*corev1.Event) {
	if pod.Cause == nil || pod.Step == "" {
		return
	}
	latest(nodeEvents, func(e *corev1.Event) bool {
		message, about := strings.CutPrefix(e.Message, "pod "+pod.Ref.String()+": ")
		w, ok := parseWarning(message, LastSeen(e))
		// A later pod may have the same name.
		same := about && ok && w.pod.Step == pod.Step && w.pod.Cause.Summary == pod.Cause.Summary && w.written.After(pod.Since)
		if same {
			pod.Cause = w.pod.Cause
		}
		return same
	})
}

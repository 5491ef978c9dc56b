package assess

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/logtext"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// outputReasons are those of the kubelet's events that repeat what a probe or a hook has printed.
var outputReasons = []string{"Unhealthy", "ProbeWarning", "FailedPostStartHook", "FailedPreStopHook"}

// Quote returns what may be shown of a message in an event or a status. Any may repeat a secret, so all go through here.
func (o Objects) Quote(message string, secrets ...string) string {
	if o.Logs {
		return redact.Error(message, secrets...)
	}
	return redact.ForPod(redact.Reported(message, secrets...))
}

// quoteEvent also leaves out the values of the pod's variables. A program may print a secret in any words at all, so of
// its output not even the recognised ones are kept.
func quoteEvent(pod *corev1.Pod, e *corev1.Event) evidence.Event {
	message, values := strings.TrimPrefix(e.Message, "(combined from similar events): "), variables(pod)
	_, container, _ := strings.Cut(strings.TrimSuffix(e.InvolvedObject.FieldPath, "}"), "{")
	q := evidence.Event{Reason: e.Reason, Container: container, Error: redact.Reported(preamble.ReplaceAllString(message, ""), values...), Quote: evidence.Quote{
		Source: evidence.LogSource("event " + safetext.Name(e.Reason)), Whole: redact.Error(message, values...), Count: max(1, int(e.Count)), Last: LastSeen(e),
		Fails: true, Volume: evidence.FailedVolume(message),
	}}
	known, _ := errtable.Match(q.Error)
	if q.Text, q.Row = redact.Logged(q.Error), known.Name; slices.Contains(outputReasons, e.Reason) {
		status := probeStatus.FindString(message)
		q.Text, q.Fails = cmp.Or(status, redact.Output(message)), status != "" || len(redact.Reasons(message)) > 0
	}
	return q
}

var (
	// preamble is what the kubelet puts before the runtime's error.
	preamble    = regexp.MustCompile(`^(?:Failed to create pod sandbox|Error): `)
	probeStatus = regexp.MustCompile(`HTTP probe failed with statuscode: \d{3}`)
)

func variables(pod *corev1.Pod) (values []string) {
	for _, c := range evidence.Containers(pod) {
		for _, variable := range c.Env {
			values = append(values, variable.Value)
		}
	}
	return values
}

// said is a quote as this reader may see it.
func (o Objects) said(q evidence.Quote) view.Quote { return diagnose.QuoteView(q, o.Logs) }

// kubeletEvents leaves out those of crilens and the scheduler, and those that say nothing of how far the pod has come.
func (o Objects) kubeletEvents(pod *corev1.Pod) (events []evidence.Event) {
	for _, e := range o.Events[EventUID(pod)] {
		if by := e.Source.Component; (by == "kubelet" || by == "attachdetach-controller") && !slices.Contains(harmlessWarnings, e.Reason) &&
			!strings.HasPrefix(e.Message, "Unable to attach or mount volumes") {
			events = append(events, quoteEvent(pod, e))
		}
	}
	return events
}

// saidOf quotes, for a terminal, why the pod or a container last ended or now waits, and what refuses the end of a deleted pod.
func (o Objects) saidOf(pod *corev1.Pod, container string) (quotes []view.Quote) {
	status := evidence.StatusOf(pod, container)
	message := cmp.Or(pod.Status.Message, cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated, &corev1.ContainerStateTerminated{}).Message)
	if waiting := status.State.Waiting; waiting != nil && waiting.Reason != "CrashLoopBackOff" {
		message = waiting.Message
	}
	if line, found := logtext.Telling(strings.Split(message, "\n")); o.Logs && found > 0 {
		quotes = append(quotes, view.Quote{Source: "status", Text: redact.Error(line, variables(pod)...), Count: 1})
	}
	if e := latest(o.Events[EventUID(pod)], func(e *corev1.Event) bool {
		return evidence.HeldByFinalizer(pod) && e.Type == corev1.EventTypeWarning && e.Source.Component != kube.Component && !LastSeen(e).Before(waitingSince(pod))
	}); e != nil {
		quotes = append(quotes, o.said(quoteEvent(pod, e).Quote))
	}
	return quotes
}

// AddOutput gives an answer a line of its container's log, in place of what the node could send of that.
func (o Objects) AddOutput(pod *corev1.Pod, v *view.Pod, q evidence.Quote) {
	c := v.Cause
	if q.Whole = redact.Error(q.Whole, variables(pod)...); c == nil {
		if q.Fails || o.Logs {
			v.Doing += "; its log says: " + o.said(q).Text
		}
		return
	}
	c.Quotes = append(slices.DeleteFunc(c.Quotes, func(old view.Quote) bool { return old.Source == q.Source }), o.said(q))
	if q.Fails && !strings.Contains(c.Summary, q.Text) {
		c.Summary += "; its log says: " + q.Text
	}
}

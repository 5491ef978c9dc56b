package assess

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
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
func (o Objects) quoteEvent(pod *corev1.Pod, e *corev1.Event) string {
	if !o.Logs && slices.Contains(outputReasons, e.Reason) {
		return redact.Output(e.Message)
	}
	var values []string
	for _, c := range evidence.Containers(pod) {
		for _, variable := range c.Env {
			values = append(values, variable.Value)
		}
	}
	return o.Quote(e.Message, values...)
}

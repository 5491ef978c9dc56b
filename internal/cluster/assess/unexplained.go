package assess

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// harmlessWarnings are the reasons of the kubelet's warnings after which it goes on with the pod.
var harmlessWarnings = []string{"MissingClusterDNS", "DNSConfigForming", "FailedToRetrieveImagePullSecret"}

// unexplained says what the API shows of a pod that waits for no proven cause. It counts as stuck once it is overdue,
// unless a crilens on its node, which knows its step and its budget, has not said so.
func (o Objects) unexplained(pod *corev1.Pod, events []*corev1.Event, v *view.Pod) {
	shown, waitsFor := statusShows(pod)
	if end := pod.DeletionTimestamp; end != nil && end.After(o.Now) {
		shown = "the pod is stopping, with " + safetext.Duration(end.Sub(o.Now).Round(time.Second)) + " of its grace period left"
	}
	v.Since = waitingSince(pod)
	var facts []view.Fact
	node := o.Nodes[pod.Spec.NodeName]
	if node.ready.Status == corev1.ConditionFalse {
		shown += ", and its node is not ready"
		facts = append(facts, fact("the node's condition Ready is False: "+o.Quote(node.ready.Message)))
	}
	during := func(e *corev1.Event) bool {
		return !LastSeen(e).Before(v.Since) && e.Source.Component != kube.Component && !slices.Contains(harmlessWarnings, e.Reason)
	}
	warned := latest(events, func(e *corev1.Event) bool {
		return during(e) && e.Type == corev1.EventTypeWarning && e.Source.Component == "kubelet"
	})
	if warned != nil {
		shown += "; the kubelet warns of " + safetext.Name(warned.Reason)
	}
	last := latest(events, during)
	for _, e := range slices.Compact([]*corev1.Event{warned, last}) {
		if e != nil {
			facts = append(facts, fact(fmt.Sprintf("%s ago, event %s: %s", safetext.Duration(max(o.Now.Sub(LastSeen(e)), 0)), e.Reason, o.said(quoteEvent(pod, e).Quote).Text)))
		}
	}
	overdue := o.overdue(pod) && !o.Watched(pod.Spec.NodeName)
	if !overdue && warned == nil && node.ready.Status != corev1.ConditionFalse {
		if v.Doing = shown; last != nil {
			v.Doing = safetext.Message(shown + "; " + facts[0].Text)
		}
		return
	}
	v.Cause, v.OverBudget = &view.Cause{Code: unknown, Summary: shown, Evidence: facts, WaitsFor: waitsFor, Failing: !overdue}, overdue
	advise(v.Cause, "read the pod's events", "-n", pod.Namespace, "events", "--for", "pod/"+pod.Name)
}

// statusShows does not guess at a step: the kubelet writes no status while it sets up volumes and the sandbox, pulls
// and runs hooks, so all of these look alike.
func statusShows(pod *corev1.Pod) (shown, waitsFor string) {
	switch {
	case pod.DeletionTimestamp != nil:
		return "the API shows only that the pod is Terminating", "the kubelet to stop it"
	case pod.Status.StartTime == nil:
		return "the kubelet has written no status for the pod", "the kubelet to take it up"
	}
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if s.State.Waiting != nil {
			return "the API shows only " + safetext.Name(cmp.Or(s.State.Waiting.Reason, "a container that waits")), "its containers to start"
		}
	}
	return "the API shows only that the pod is not Ready", "the kubelet"
}

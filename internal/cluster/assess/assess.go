// Package assess says what holds pods up from the objects of the API server, for the kubectl plugin. It does no I/O.
package assess

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

const (
	unknown = diagnose.Unknown
	// fromAnywhere leads from advice to its kubectl command.
	fromAnywhere = " (from anywhere): "
)

// Objects is what was read of a cluster beside its pods.
type Objects struct {
	Now time.Time
	// Events has the events of each pod by EventUID, oldest first. It is nil if the user may not list them.
	Events map[types.UID][]*corev1.Event
	// Nodes is nil if the user may not list them.
	Nodes map[string]Node
	// LastStart has, for each node, when the latest of its Ready pods got its sandbox.
	LastStart map[string]time.Time
	// Logs allows messages to be quoted. It is for a reader at a terminal.
	Logs bool
}

// EventUID is the UID by which events and the node know a pod. For a static pod it is the hash of its manifest.
func EventUID(pod *corev1.Pod) types.UID {
	return cmp.Or(types.UID(pod.Annotations[corev1.MirrorPodAnnotationKey]), pod.UID)
}

// ReadyOrEnded reports whether the pod's status, apart from PodStuck, shows nothing to wait for.
func ReadyOrEnded(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && (evidence.Finished(pod) || evidence.Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue)
}

// Settled reports whether nothing can be holding the pod up.
func (o Objects) Settled(pod *corev1.Pod) bool {
	_, isWarned := o.conditionWarning(pod)
	return ReadyOrEnded(pod) && !isWarned
}

// Pod says what holds a pod up. It prefers the word of the node's crilens, unless the node has fallen silent since.
func (o Objects) Pod(pod *corev1.Pod) view.ClusterPod {
	answer := view.ClusterPod{Owner: OwnerOf(pod)}
	answer.Header = view.Header{SchemaVersion: view.SchemaVersion, Node: pod.Spec.NodeName, Source: view.API, Time: o.Now}
	answer.Pod = view.Pod{Ref: view.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(EventUID(pod))}, State: stateOf(pod)}
	v := &answer.Pod
	if o.Settled(pod) {
		v.Finished = evidence.Finished(pod)
		return answer
	}
	events := o.Events[EventUID(pod)]
	warned, isWarned := o.conditionWarning(pod)
	proven, isProven := diagnose.FromStatus(kube.Trim(pod), hookFailures(events), o.Now)
	if !isWarned && !isProven && v.State != evidence.PodRunning {
		warned, isWarned = o.eventWarning(pod)
	}
	lost, isLost := o.lostNode(pod, events)
	switch {
	case isLost && !(isWarned && warned.explainsSilence(lost.Since)) && !(evidence.Finished(pod) && isProven):
		if isWarned {
			lost.Evidence = append(lost.Evidence, fact("before that, crilens said: "+warned.message))
		}
		v.Cause, v.Since, v.OverBudget = &lost.Cause, lost.Since, true
	case isWarned:
		warned.pod.Ref, warned.pod.State, warned.pod.OverBudget = v.Ref, v.State, true
		*v, answer.Warned = warned.pod, true
	case isProven && proven.Is(diagnose.Benign):
		v.Doing = proven.Summary
	case isProven && (proven.Is(diagnose.Silent) || o.overdue(pod)):
		v.Cause, v.Container, v.Since, v.OverBudget = proven.View(o.Logs), proven.Container, proven.Since, !proven.Is(diagnose.Silent)
		if v.OverBudget {
			v.Since = waitingSince(pod)
		}
	case pod.Spec.NodeName == "" && pod.DeletionTimestamp == nil:
		o.unscheduled(pod, v)
	default:
		o.unexplained(pod, events, v)
	}
	return answer
}

// hookFailures has the time of the kubelet's latest FailedPostStartHook event for each container.
func hookFailures(events []*corev1.Event) map[string]time.Time {
	failures := map[string]time.Time{}
	for _, e := range events {
		if _, container, ok := strings.Cut(e.InvolvedObject.FieldPath, "{"); ok && e.Reason == "FailedPostStartHook" {
			failures[strings.TrimSuffix(container, "}")] = LastSeen(e)
		}
	}
	return failures
}

func stateOf(pod *corev1.Pod) evidence.PodState {
	switch {
	case pod.DeletionTimestamp != nil:
		return evidence.PodStopping
	case evidence.Finished(pod):
		return evidence.PodGone
	case pod.Status.Phase == corev1.PodRunning:
		return evidence.PodRunning
	}
	return evidence.PodStarting
}

// waitingSince is when the pod was deleted, or else ceased to be Ready, or else came to its node, or else was made.
func waitingSince(pod *corev1.Pod) time.Time {
	if pod.DeletionTimestamp != nil {
		return pod.DeletionTimestamp.Add(-evidence.DeletionGrace(pod))
	}
	since := later(pod.CreationTimestamp.Time, TrueSince(pod, corev1.PodScheduled))
	if pod.Status.Phase == corev1.PodRunning {
		since = later(since, evidence.Condition(pod, corev1.PodReady).LastTransitionTime.Time)
	}
	return since
}

// budget is how long a wait may last of which no crilens has said anything.
func budget(pod *corev1.Pod) time.Duration {
	if pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.InitContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.State.Running != nil && !s.Ready
	}) {
		return step.InitContainer.Row().Budget
	}
	return step.KubeletWait.Row().Budget + evidence.DeletionGrace(pod)
}

func (o Objects) overdue(pod *corev1.Pod) bool { return o.Now.Sub(waitingSince(pod)) > budget(pod) }

// advise ends a cause's advice in a kubectl command, as package diagnose does.
func advise(c *view.Cause, advice string, args ...string) {
	c.Command = shellescape.QuoteCommand(append([]string{"kubectl"}, args...))
	c.Advice = advice + fromAnywhere + c.Command
}

func fact(text string) view.Fact { return view.Fact{Text: safetext.Message(text)} }

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// LastSeen is when an event last happened, whichever of the two event APIs wrote it.
func LastSeen(e *corev1.Event) time.Time {
	last := later(e.LastTimestamp.Time, e.EventTime.Time)
	if e.Series != nil {
		last = later(last, e.Series.LastObservedTime.Time)
	}
	return last
}

// latest returns nil if no event matches.
func latest(events []*corev1.Event, matches func(*corev1.Event) bool) *corev1.Event {
	for _, e := range slices.Backward(events) {
		if matches(e) {
			return e
		}
	}
	return nil
}

// Package assess says what holds pods up from the objects of the API server, for the kubectl plugin. It does no I/O.
package assess

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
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
	// Newest has when the latest pod of each Family was made, and Recovered the latest that is AtGoal.
	Newest, Recovered map[view.Owner]time.Time
	// Logs allows messages to be quoted. It is for a reader at a terminal.
	Logs bool

	Claims  Lazy[*corev1.PersistentVolumeClaim]
	Budgets Lazy[*policyv1.PodDisruptionBudget]
	Leases  Lazy[*coordinationv1.Lease]
	// Peers are all pods, whatever was selected. ClaimEvents and FailedCreates are oldest first.
	Peers                      Lazy[*corev1.Pod]
	ClaimEvents, FailedCreates Lazy[*corev1.Event]
}

// Lazy lists objects once, when an answer first needs them.
type Lazy[T runtime.Object] func() []T

// All is nil only if they could not be read.
func (l Lazy[T]) All() []T {
	if l == nil {
		return nil
	}
	return l()
}

// EventUID is the UID by which events and the node know a pod. For a static pod it is the hash of its manifest.
func EventUID(pod *corev1.Pod) types.UID {
	return cmp.Or(types.UID(pod.Annotations[corev1.MirrorPodAnnotationKey]), pod.UID)
}

// AtGoal reports whether the pod's status, apart from PodStuck, shows nothing to wait for and nothing that has gone wrong.
func AtGoal(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && (pod.Status.Phase == corev1.PodSucceeded || evidence.Ready(pod))
}

// Listed reports whether a list should have the answer. It leaves out a failed pod an hour after it has been replaced and,
// unless it was evicted, once a later one has fared well.
func (o Objects) Listed(pod *corev1.Pod, answer view.ClusterPod) bool {
	if !answer.Finished || answer.Cause == nil || answer.Owner == (view.Owner{}) {
		return answer.Cause != nil || answer.Doing != ""
	}
	family, made := answer.Owner.Family(), pod.CreationTimestamp.Time
	return (!o.Recovered[family].After(made) || answer.Cause.Code == "evicted") && (!o.Newest[family].After(made) || o.Now.Sub(Later(answer.Since, made)) < time.Hour)
}

// Pod says what holds a pod up, or else its eviction from a cordoned node.
func (o Objects) Pod(pod *corev1.Pod) view.ClusterPod {
	answer := o.ownCause(pod)
	if answer.Cause == nil && o.Nodes[pod.Spec.NodeName].Cordoned {
		o.BlockEviction(pod, &answer.Pod)
	}
	return answer
}

// ownCause prefers the word of the node's crilens, unless the node has fallen silent since.
func (o Objects) ownCause(pod *corev1.Pod) view.ClusterPod {
	answer := view.ClusterPod{Owner: view.OwnerOf(pod)}
	answer.Header = view.Header{SchemaVersion: view.SchemaVersion, Node: pod.Spec.NodeName, Source: view.API, Time: o.Now}
	answer.Pod = view.Pod{Ref: view.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(EventUID(pod))}, State: stateOf(pod)}
	v := &answer.Pod
	v.Finished = evidence.Finished(pod) && pod.DeletionTimestamp == nil
	events := o.Events[EventUID(pod)]
	warned, isWarned := o.conditionWarning(pod)
	if AtGoal(pod) && !isWarned && (v.Finished || !evidence.Restarted(pod)) {
		return answer
	}
	proven, isProven := diagnose.FromStatus(kube.Trim(pod), o.kubeletEvents(pod), o.Now)
	if !isWarned && v.State != evidence.PodRunning && (!isProven || !proven.Is(diagnose.Silent) || proven.Is(diagnose.Symptom)) {
		warned, isWarned = o.eventWarning(pod)
	}
	// Where a crilens runs, it knows the budget.
	overdue := o.overdue(pod) && (!o.Watched(pod.Spec.NodeName) || pod.DeletionTimestamp != nil)
	lost, isLost := o.lostNode(pod, events)
	told, isTold := o.progress(pod)
	switch {
	case isLost && !(isWarned && warned.explainsSilence(lost.Since)) && !(evidence.Finished(pod) && isProven) && !v.Finished:
		if isWarned {
			lost.Evidence = append(lost.Evidence, fact("before that, crilens said: "+warned.message))
		}
		v.Cause, v.Since, v.OverBudget = &lost.Cause, lost.Since, true
	case isWarned:
		warned.pod.Ref, warned.pod.State, warned.pod.OverBudget = v.Ref, v.State, true
		if *v, answer.Warned = warned.pod, true; isProven && proven.Code == v.Cause.Code {
			v.Cause.Quotes, v.Cause.Lasting = proven.View(o.Logs).Quotes, proven.Is(diagnose.Lasting) // a node reads no events
		}
		if isTold && told.Step == v.Step && told.Progress != nil {
			v.Cause.Summary, v.Progress = told.Doing, told.Progress // the warning's figures are of its time
		}
	case isTold && !AtGoal(pod) && (!isProven || !proven.Is(diagnose.Silent) && len(proven.Quotes) == 0):
		told.Ref, told.State = v.Ref, v.State
		*v = told
	case isProven && (proven.Is(diagnose.Benign) || !proven.Is(diagnose.Silent) && len(proven.Quotes) == 0 && !overdue):
		v.Doing, v.Container = proven.Summary, proven.Container
	case isProven:
		v.Cause, v.Container, v.Since, v.OverBudget = proven.View(o.Logs), proven.Container, proven.Since, overdue && !proven.Is(diagnose.Silent)
		if v.Cause.Failing = !v.OverBudget; !proven.Is(diagnose.Silent) || v.Since.IsZero() {
			v.Since = waitingSince(pod)
		}
		v.Cause.Quotes = append(v.Cause.Quotes, o.saidOf(pod, v.Container)...)
	case AtGoal(pod), v.Finished:
	case pod.DeletionTimestamp == nil && o.unboundClaim(pod, v):
	case pod.Spec.NodeName == "" && pod.DeletionTimestamp == nil:
		o.unscheduled(pod, v)
	default:
		o.unexplained(pod, events, v)
	}
	return answer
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
	since := Later(pod.CreationTimestamp.Time, TrueSince(pod, corev1.PodScheduled))
	if pod.Status.Phase == corev1.PodRunning {
		since = Later(since, evidence.Condition(pod, corev1.PodReady).LastTransitionTime.Time)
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

// hop is the next party in a chain of waits that the API server's records show.
func hop(verb waitfor.Verb, kind waitfor.Kind, name, rest string) view.Hop {
	h := view.Hop{Text: safetext.Message(strings.TrimSpace(string(verb) + " " + name + rest)), Kind: kind, Name: safetext.Message(name), Verb: verb}
	if verb != "" {
		h.Proof = waitfor.Record
	}
	return h
}

func fact(text string) view.Fact { return view.Fact{Text: safetext.Message(text)} }

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// LastSeen is when an event last happened, whichever of the two event APIs wrote it.
func LastSeen(e *corev1.Event) time.Time {
	last := Later(e.LastTimestamp.Time, e.EventTime.Time)
	if e.Series != nil {
		last = Later(last, e.Series.LastObservedTime.Time)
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

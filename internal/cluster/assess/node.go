package assess

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

const (
	kubeletDisconnected view.Code = "kubelet-disconnected"
	// heartbeatLife is two of the heartbeats with which crilens renews the node's condition, and a minute.
	heartbeatLife = 11 * time.Minute
)

// Node is what bears on a node's pods. A condition is zero if the node lacks it.
type Node struct {
	Cordoned       bool
	ready, stalled corev1.NodeCondition
	// pressures are the kubelet's other conditions that are True. labels are kept only of a cordoned node.
	pressures []string
	labels    labels.Set
}

// NodeOf keeps what is needed of a node.
func NodeOf(node *corev1.Node) (n Node) {
	if n.Cordoned = node.Spec.Unschedulable; n.Cordoned {
		n.labels = node.Labels
	}
	for _, c := range node.Status.Conditions {
		switch c.Type {
		case corev1.NodeReady:
			n.ready = c
		case kube.RuntimeStalled:
			n.stalled = c
		case corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeNetworkUnavailable:
			if c.Status == corev1.ConditionTrue {
				n.pressures = append(n.pressures, string(c.Type))
			}
		}
	}
	return n
}

// Watched reports whether a crilens keeps the node's condition up to date.
func (o Objects) Watched(node string) bool {
	return o.Now.Sub(o.Nodes[node].stalled.LastHeartbeatTime.Time) < heartbeatLife
}

// Unreachable reports whether the node is known to have fallen silent.
func (o Objects) Unreachable(node string) bool {
	return o.Nodes[node].ready.Status == corev1.ConditionUnknown
}

// nodeCause says why no pod can be expected to start on a node. Unless a pod there is still warned of, the condition
// RuntimeStalled is not believed once a pod has started or the node has become Ready since it was last written.
func (o Objects) nodeCause(name string, podWarned bool) (view.NodeCause, bool) {
	n, recovered := o.Nodes[name], o.LastStart[name]
	if n.ready.Status == corev1.ConditionTrue {
		recovered = Later(recovered, n.ready.LastTransitionTime.Time)
	}
	switch {
	case o.Unreachable(name):
		c := view.NodeCause{Since: n.ready.LastTransitionTime.Time, Cause: view.Cause{
			Code: kubeletDisconnected, WaitsFor: "its node",
			Summary:  fmt.Sprintf("node %s is unreachable: its kubelet no longer reports to the API server", name),
			Evidence: []view.Fact{fact("the node's condition Ready is Unknown: " + o.Quote(n.ready.Message))},
		}}
		advise(&c.Cause, "check that the machine is up and its kubelet runs; its pods may still be running, and a forced deletion would not stop them",
			"describe", "node", name)
		return c, true
	case n.stalled.Status == corev1.ConditionTrue && o.Watched(name) && (podWarned || !recovered.After(n.stalled.LastHeartbeatTime.Time)):
		code := kube.CauseCode(n.stalled.Reason)
		return view.NodeCause{Since: n.stalled.LastTransitionTime.Time, Cause: view.Cause{
			Code: view.Code(code), Summary: safetext.Message("node " + name + ": " + strings.TrimSuffix(n.stalled.Message, " ("+code+")")),
		}}, true
	}
	return view.NodeCause{}, false
}

// lostNode explains a pod whose node is unreachable or gone, so that its status is no longer kept up.
func (o Objects) lostNode(pod *corev1.Pod, events []*corev1.Event) (view.NodeCause, bool) {
	name := pod.Spec.NodeName
	_, exists := o.Nodes[name]
	c := view.NodeCause{Since: waitingSince(pod), Cause: view.Cause{Code: unknown, WaitsFor: "its node"}}
	switch {
	case name == "":
		return c, false
	case o.Unreachable(name):
		c, _ = o.nodeCause(name, false)
		c.Since = Later(c.Since, pod.CreationTimestamp.Time)
		return c, true
	case o.Nodes != nil:
		c.Summary = "the cluster has no node " + name
		advise(&c.Cause, "check the pod's nodeName; Kubernetes deletes a pod whose node stays away", "get", "nodes")
		return c, !exists && o.overdue(pod) // the node may be newer than the list
	}
	// The node controller alone makes a pod unready while its containers count as ready, and the kubelet undoes that.
	marked := latest(events, func(e *corev1.Event) bool { return e.Reason == "NodeNotReady" })
	ready := evidence.Condition(pod, corev1.PodReady)
	if marked == nil || ready.Status != corev1.ConditionFalse || ready.Reason != "" ||
		evidence.Condition(pod, corev1.ContainersReady).Status != corev1.ConditionTrue {
		return c, false
	}
	c.Since, c.Summary = ready.LastTransitionTime.Time, fmt.Sprintf("node %s is unreachable or not ready", name)
	c.Advice = "ask the cluster's operator to check the node; the pod may still be running, and a forced deletion would not stop it"
	c.Evidence = []view.Fact{fact("the node controller has marked the pod as not Ready, with the event NodeNotReady")}
	return c, true
}

// NodeGoal judges a node. It should be Ready and, once it is cordoned, empty but for the pods that a drain leaves.
func (o Objects) NodeGoal(name string, left int) view.Goal {
	n, state := o.Nodes[name], "is Ready"
	if o.Nodes == nil {
		state = "could not be read"
	} else if n.ready.Status != corev1.ConditionTrue {
		state = "is not Ready: " + o.Quote(n.ready.Message)
	}
	if len(n.pressures) > 0 {
		state += ", with " + strings.Join(n.pressures, " and ")
	}
	if n.Cordoned {
		state = fmt.Sprintf("is cordoned, has %s left to evict, and %s", english.Plural(left, "pod", ""), state)
	}
	return view.Goal{Owner: view.Owner{Kind: "Node", Name: name}, State: state, Reached: state == "is Ready" || n.Cordoned && left == 0}
}

package assess

import (
	"cmp"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// obstacles are phrases of the scheduler. It gives one reason for each node, and most clusters have nodes that a taint
// or a selector rules out on purpose, so those come last.
var obstacles = []struct{ phrase, advice, field string }{
	{"persistentvolumeclaim", "see why the pod's claims are missing or not bound", ""},
	{"insufficient ", "lower the pod's requests, make room, or add a node; to see the requests", "{.spec.containers[*].resources.requests}"},
	{"too many pods", "make room on a node, or add one; to see which nodes the pod may use", "{.spec.nodeSelector}{.spec.affinity}"},
	{"free ports", "drop the pod's hostPort, or add a node on which it is free", "{.spec.containers[*].ports}"},
	{"volume", "add or free a node that can reach the pod's volumes; to see its claims", ""},
	{"topology spread", "add a node where the pod may go, or loosen its constraints", "{.spec.topologySpreadConstraints}"},
	{"affinity rules", "add a node where the pod may go, or loosen its affinity", "{.spec.affinity}"},
	{"were unschedulable", "uncordon or add a node; to see which nodes the pod may use", "{.spec.nodeSelector}{.spec.affinity}"},
	{"node affinity/selector", "label a node to match, or change the pod's selector", "{.spec.nodeSelector}{.spec.affinity}"},
	{"taint", "add a node without the taint, or let the pod tolerate it if it belongs there", "{.spec.tolerations}"},
}

// unscheduled explains a pod that has no node, in the scheduler's own words.
func (o Objects) unscheduled(pod *corev1.Pod, v *view.Pod) {
	scheduled := evidence.Condition(pod, corev1.PodScheduled)
	c := &view.Cause{Code: "unscheduled", WaitsFor: "a node"}
	show := func(advice, field string) {
		advise(c, advice, "-n", pod.Namespace, "get", "pod", pod.Name, "-o", "jsonpath="+field)
	}
	overdue := o.overdue(pod)
	switch {
	case len(pod.Spec.SchedulingGates) > 0:
		c.Summary = "the pod is held back from the scheduler by the gate " + pod.Spec.SchedulingGates[0].Name
		show("see why the controller that owns the gate has not removed it", "{.spec.schedulingGates}")
		overdue = false // a queue may hold a pod for as long as it likes
	case scheduled.Message == "" && !overdue:
		v.Doing = "the pod waits for the scheduler"
		return
	case scheduled.Message == "":
		c.Summary = "the scheduler " + cmp.Or(pod.Spec.SchedulerName, corev1.DefaultSchedulerName) + " has said nothing of the pod"
		show("check that a scheduler of that name runs", "{.spec.schedulerName}")
	default:
		reasons, _, _ := strings.Cut(scheduled.Message, ". ")
		c.Summary = "the scheduler finds no node: " + o.Quote(strings.TrimSuffix(reasons, "."))
		c.Evidence = []view.Fact{fact("the scheduler says: " + o.Quote(scheduled.Message))}
		advise(c, "read what the scheduler and any autoscaler say in the pod's events", "-n", pod.Namespace, "events", "--for", "pod/"+pod.Name)
		for _, obstacle := range obstacles {
			if !strings.Contains(strings.ToLower(reasons), obstacle.phrase) {
				continue
			}
			if obstacle.field == "" {
				advise(c, obstacle.advice, "-n", pod.Namespace, "get", "persistentvolumeclaims")
			} else {
				show(obstacle.advice, obstacle.field)
			}
			break
		}
	}
	if node := pod.Status.NominatedNodeName; node != "" {
		c.Evidence = append(c.Evidence, fact("the pod is nominated for node "+node))
	}
	c.Summary, c.Failing = safetext.Message(c.Summary), !overdue
	v.Cause, v.Since, v.OverBudget = c, waitingSince(pod), overdue
}

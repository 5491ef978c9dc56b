package assess

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// obstacles are phrases of the scheduler, from its last filter to its first. It gives one reason for each node, and the
// nodes that got furthest say most, as the others are often ruled out on purpose.
var obstacles = []struct{ phrase, advice, field string }{
	{"persistentvolumeclaim", "see why the pod's claims are missing or not bound", ""},
	{"affinity rules", "add a node where the pod may go, or loosen its affinity", "{.spec.affinity}"},
	{"topology spread", "add a node where the pod may go, or loosen its constraints", "{.spec.topologySpreadConstraints}"},
	{"volume", "add or free a node that can reach the pod's volumes; to see its claims", ""},
	{"insufficient ", "lower the pod's requests, make room, or add a node; to see the requests", "{.spec.containers[*].resources.requests}"},
	{"too many pods", "make room on a node, or add one; to see which nodes the pod may use", "{.spec.nodeSelector}{.spec.affinity}"},
	{"free ports", "drop the pod's hostPort, or add a node on which it is free", "{.spec.containers[*].ports}"},
	{bySelector, "label a node to match, or change the pod's selector", "{.spec.nodeSelector}{.spec.affinity}"},
	{"taint", "add a node without the taint, or let the pod tolerate it if it belongs there", "{.spec.tolerations}"},
	{"were unschedulable", "uncordon or add a node; to see which nodes the pod may use", "{.spec.nodeSelector}{.spec.affinity}"},
}

const bySelector = "node affinity/selector"

// wantedLabels words the labels that a pod requires of its node.
func wantedLabels(spec *corev1.PodSpec) string {
	wanted := strings.Fields(labels.Set(spec.NodeSelector).String())
	if a := spec.Affinity; a != nil && a.NodeAffinity != nil && a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		for _, term := range a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			for _, e := range term.MatchExpressions {
				wanted = append(wanted, fmt.Sprint(e.Key, " ", e.Operator, " ", e.Values))
			}
		}
	}
	return cmp.Or(strings.Join(wanted, "; "), "no labels")
}

// silentScheduler tells a scheduler that does not run from one that renews its lease, and yet does not work.
func (o Objects) silentScheduler(name string) (state, advice string) {
	for _, lease := range o.Leases.All() {
		if l := lease.Spec; lease.Name == strings.Replace(name, corev1.DefaultSchedulerName, "kube-scheduler", 1) &&
			l.RenewTime != nil && l.HolderIdentity != nil && l.LeaseDurationSeconds != nil && o.Now.Sub(l.RenewTime.Time).Seconds() < float64(*l.LeaseDurationSeconds) {
			return ", although it runs: instance " + safetext.Name(*l.HolderIdentity) + " renews its lease", "read that instance's log, and restart it if it schedules nothing"
		}
	}
	return "", "check that a scheduler of that name runs"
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
		name := cmp.Or(pod.Spec.SchedulerName, corev1.DefaultSchedulerName)
		state, advice := o.silentScheduler(name)
		c.Summary = "the scheduler " + name + " has said nothing of the pod" + state
		show(advice, "{.spec.schedulerName}")
	default:
		reasons, _, _ := strings.Cut(scheduled.Message, ". ")
		c.Summary = "the scheduler finds no node: " + o.Quote(strings.TrimSuffix(reasons, "."))
		c.Evidence = []view.Fact{fact("the scheduler says: " + o.Quote(scheduled.Message))}
		advise(c, "read what the scheduler and any autoscaler say in the pod's events", "-n", pod.Namespace, "events", "--for", "pod/"+pod.Name)
		for _, obstacle := range obstacles {
			if !strings.Contains(strings.ToLower(reasons), obstacle.phrase) {
				continue
			}
			if obstacle.phrase == bySelector {
				c.Summary += "; the pod needs " + wantedLabels(&pod.Spec)
				for name, node := range o.Nodes {
					if node.Cordoned && len(pod.Spec.NodeSelector) > 0 && labels.SelectorFromSet(pod.Spec.NodeSelector).Matches(node.labels) {
						obstacle.advice = "node " + name + " has those labels, and is cordoned; uncordon it, or " + obstacle.advice
						break
					}
				}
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

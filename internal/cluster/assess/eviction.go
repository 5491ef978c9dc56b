package assess

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
)

// Drained reports whether a drain waits for the pod to go.
func Drained(pod *corev1.Pod) bool {
	return view.OwnerOf(pod).Kind != "DaemonSet" && pod.Annotations[corev1.MirrorPodAnnotationKey] == ""
}

// Draining says what keeps a pod on a node that is being drained.
func (o Objects) Draining(pod *corev1.Pod) view.ClusterPod {
	answer := o.ownCause(pod)
	if answer.Finished {
		answer.Cause = nil // how it ended holds up no drain
	}
	if o.BlockEviction(pod, &answer.Pod) || answer.Cause != nil || answer.Doing != "" {
		return answer
	}
	answer.Doing = "the pod has not been evicted yet"
	if answer.Owner == (view.Owner{}) {
		answer.Doing += "; it has no controller, so kubectl drain needs --force, and the pod is then lost"
	} else if slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil }) {
		answer.Doing += "; it has an emptyDir, so kubectl drain needs --delete-emptydir-data, and that data is then lost"
	}
	return answer
}

// BlockEviction gives the pod a cause if the API server would refuse to evict it, and reports whether it would.
func (o Objects) BlockEviction(pod *corev1.Pod, v *view.Pod) bool {
	if pod.Status.Phase != corev1.PodRunning || pod.DeletionTimestamp != nil || !Drained(pod) {
		return false
	}
	budgets := slices.DeleteFunc(slices.Clone(o.Budgets.All()), func(b *policyv1.PodDisruptionBudget) bool { return !covers(b, pod) })
	if len(budgets) == 0 {
		return false
	}
	b, status := budgets[0], budgets[0].Status
	policy, name := b.Spec.UnhealthyPodEvictionPolicy, "PodDisruptionBudget "+b.Name
	c := &view.Cause{Code: "eviction-blocked", WaitsFor: "its eviction", Failing: true, Chain: []view.Hop{
		hop("", waitfor.Host, "the drain of node "+pod.Spec.NodeName, ""),
		hop(waitfor.RefusedBy, waitfor.Policy, name, fmt.Sprintf(", which needs %d healthy pods and has %d of %d", status.DesiredHealthy, status.CurrentHealthy, status.ExpectedPods)),
	}}
	why, advice := "it counts on pods that do not exist", "see why its workload is short of pods; to see the budget"
	switch {
	case len(budgets) > 1:
		why, advice = budgets[1].Name+" selects the pod too, and Kubernetes evicts no pod that has two", "let only one budget select the pod; to see the first"
	case status.DisruptionsAllowed > 0,
		!evidence.Ready(pod) && (policy != nil && *policy == policyv1.AlwaysAllow || status.CurrentHealthy >= status.DesiredHealthy && status.DesiredHealthy > 0):
		return false
	case status.ExpectedPods == 0:
		why, advice = "its controller cannot count the pods", "give the budget a whole minAvailable if its pods have no workload; its conditions say more"
	case status.DesiredHealthy >= status.ExpectedPods:
		why, advice = "it needs all of its pods, and so never will", "add a replica, or lower minAvailable or raise maxUnavailable; to see the budget"
	}
	advise(c, advice, "-n", b.Namespace, "describe", "poddisruptionbudgets", b.Name)
	if len(budgets) == 1 && status.DesiredHealthy < status.ExpectedPods {
		peers := o.Peers.All()
		if i := slices.IndexFunc(peers, func(p *corev1.Pod) bool { return covers(b, p) && !AtGoal(p) && !evidence.Finished(p) }); i >= 0 {
			peer := o.ownCause(peers[i])
			why = "pod " + peers[i].Name + " is not Ready, and uses it up"
			c.Chain = append(c.Chain, hop(waitfor.WaitsFor, waitfor.Pod, "pod "+peer.Ref.String(), ": "+cmp.Or(peer.Cause, &view.Cause{Summary: peer.Doing}).Summary))
			advise(c, "get that pod Ready, and the drain goes on; to see what holds it up", "crilens", "explain", "-n", b.Namespace, peers[i].Name)
		}
	}
	c.Summary = name + " allows no eviction: " + why
	*v = view.Pod{Ref: v.Ref, State: v.State, Cause: c}
	return true
}

func covers(b *policyv1.PodDisruptionBudget, pod *corev1.Pod) bool {
	if b.Namespace != pod.Namespace {
		return false
	}
	selector, err := metav1.LabelSelectorAsSelector(b.Spec.Selector)
	return err == nil && selector.Matches(labels.Set(pod.Labels))
}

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
	"github.com/crilens/crilens/internal/text/safetext"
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
	if !o.BlockEviction(pod, &answer.Pod) && answer.Cause == nil && answer.Doing == "" {
		answer.Doing = "the pod has not been evicted yet"
	}
	return answer
}

// DrainFlags has the pods for which kubectl drain, unless it is given a flag, evicts none at all.
type DrainFlags struct{ ofDaemonSets, withEmptyDir, uncontrolled []string }

// Add takes in one of the node's pods, whatever else holds it up.
func (f *DrainFlags) Add(pod *corev1.Pod) {
	name, owner := safetext.Name(pod.Namespace+"/"+pod.Name), view.OwnerOf(pod)
	switch {
	case evidence.Finished(pod):
	case owner.Kind == "DaemonSet":
		f.ofDaemonSets = append(f.ofDaemonSets, name)
	case Drained(pod):
		if slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil }) {
			f.withEmptyDir = append(f.withEmptyDir, name)
		}
		if owner == (view.Owner{}) {
			f.uncontrolled = append(f.uncontrolled, name)
		}
	}
}

// Notes says which flags are needed, for which pods, and at what price.
func (f *DrainFlags) Notes() (notes []string) {
	need := func(pods []string, flag string) {
		if len(pods) > 0 {
			notes = append(notes, "kubectl drain needs "+flag+": "+safetext.Some(pods, 3))
		}
	}
	need(f.ofDaemonSets, "--ignore-daemonsets, to leave the pods of DaemonSets")
	need(f.withEmptyDir, "--delete-emptydir-data, and the data in each emptyDir is then lost")
	need(f.uncontrolled, "--force, and each pod with no controller is then lost")
	return notes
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

package diagnose

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// proveKubeletDisconnected explains a pod that waits for the kubelet to hear from the API server, or to write to it,
// while the kubelet's heartbeat stands still and crilens gets through.
func proveKubeletDisconnected(s evidence.Snapshot) (Cause, bool) {
	lease := s.Node.Lease
	if lease.Interval <= 0 || lease.Unrenewed < lease.Interval*3/2 || s.Node.APIStale || !kubeletAtWork(s.Node) {
		return Cause{}, false
	}
	var effect string
	_, disagree := proveStatusMismatch(s)
	switch {
	case unadmitted(s):
		effect = "it has not heard of the pod"
	case stopNotBegun(s) && s.NoCall() && s.Step == step.KubeletWait:
		effect = "it has not heard of the pod's deletion"
	case stopNotBegun(s), s.Deleting && s.Step.Is(step.Assumed) && s.API != nil && onlyObjectLeft(s):
		effect = "it cannot complete the pod's deletion"
	case disagree:
		effect = "it cannot update the pod's status"
	default:
		return Cause{}, false
	}
	return Cause{
		Summary: "the kubelet is not reaching the API server, so " + effect,
		Advice:  "ask the node's operator to check the kubelet's connection to the API server; a forced deletion would not stop the pod",
		OperatorAdvice: "search the kubelet's log for \"lease\", and check its certificate and any load balancer before the API server; " +
			"a restart of the kubelet connects anew, and running containers survive it. To see its last heartbeat",
		Command: command("kubectl", "-n", corev1.NamespaceNodeLease, "get", "lease", lease.Name, "-o", "jsonpath={.spec.renewTime}"),
		Evidence: []Fact{{PID: s.Node.Kubelet.PID, Text: fmt.Sprintf("the API server answers crilens, but the kubelet has not renewed the node's Lease for %s, which it should do every %s",
			safetext.Duration(lease.Unrenewed), safetext.Duration(lease.Interval))}},
		Culprit: "kubelet",
	}, true
}

// kubeletAtWork rules out the other reasons for a Lease to stand still: a kubelet that is gone, halted or still starting.
func kubeletAtWork(node *evidence.Node) bool {
	const relistLag, quickStart, slowStart = 5 * time.Second, time.Minute, 5 * time.Minute
	p, relist := node.Host.Kubelet, node.Kubelet.LastRelist
	switch {
	case p.Halted():
		return false
	case relist.IsZero():
		return p.PID != 0 && (node.Lease.Renewed.After(p.Started) || node.Now.Sub(p.Started) > slowStart)
	}
	return node.Now.Sub(relist) < relistLag && (node.Lease.Renewed.After(p.Started) || node.Now.Sub(p.Started) > quickStart)
}

// onlyObjectLeft reports whether all that remains of a deleted pod is for the kubelet to remove it from the API server.
func onlyObjectLeft(s evidence.Snapshot) bool {
	return s.Node.ListedAnew() && !s.InRuntime().Alive() && len(s.Volumes.Unreleased) == 0 && !evidence.HeldByFinalizer(s.API)
}

package cluster

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// Detail says how far an explanation goes.
type Detail struct {
	// Verbose is passed on to the node's crilens.
	Verbose bool
	// Debug, if set, starts a pod on a node that gives no answer otherwise.
	Debug *Debug
}

// ExplainPod says what holds one pod up.
func (c *Client) ExplainPod(ctx context.Context, namespace, name string, detail Detail) (view.ClusterPod, error) {
	pod, err := c.core.Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		err = fmt.Errorf("no pod %q in namespace %s; a workload is named as in deploy/%s", name, namespace, safetext.Name(name))
	}
	if err != nil {
		return view.ClusterPod{}, err
	}
	o, notes := c.surroundings(ctx, Scope{Namespace: namespace, Node: pod.Spec.NodeName}, unsettled{pods: map[types.UID]*corev1.Pod{pod.UID: pod}})
	answer := o.Pod(pod)
	if pod.Spec.NodeName != "" {
		answer.Notes = notes
	}
	if pod.Status.Phase == corev1.PodFailed && pod.Status.Reason != "" {
		answer.Notes = append(answer.Notes, safetext.Message("the pod has failed: "+pod.Status.Reason+": "+o.Quote(pod.Status.Message)))
	}
	return answer, c.deepen(ctx, o, &answer, detail)
}

// ExplainWorkload says what holds up the pods of a workload, and goes into detail for the first pod with each cause.
func (c *Client) ExplainWorkload(ctx context.Context, namespace string, workload assess.Target, detail Detail) (view.ClusterStatus, error) {
	scope, pods, total := Scope{Namespace: namespace}, newUnsettled(), 0
	if _, err := c.EachPod(ctx, scope, func(pod *corev1.Pod) {
		if workload.Has(pod) {
			total++
			pods.note(pod)
		}
	}); err != nil {
		return view.ClusterStatus{}, err
	}
	o, notes := c.surroundings(ctx, scope, pods)
	// If this fails, so has the list of the pods' events, or there is no pod to explain.
	refusals, _ := c.events(ctx, namespace, "reason=FailedCreate", func(e *corev1.Event) bool {
		return workload.Controls(e.InvolvedObject.Kind, e.InvolvedObject.Name)
	})
	switch {
	case len(refusals) > 0:
		last := refusals[len(refusals)-1]
		notes = append(notes, safetext.Message(fmt.Sprintf("%s ago, a pod could not be created: %s", safetext.Duration(max(o.Now.Sub(assess.LastSeen(last)), 0)), o.Quote(last.Message))))
	case total == 0 && assess.WorkloadKinds[workload.Kind] == "":
		return view.ClusterStatus{}, fmt.Errorf("no pod in namespace %s belongs to %q; if %q is a namespace, give it with -n", namespace, workload, workload.Kind)
	case total == 0:
		return view.ClusterStatus{}, fmt.Errorf("no pod in namespace %s belongs to %q", namespace, workload)
	}

	st := o.Status(pods.assess(o), false)
	st.Scope, st.Notes = fmt.Sprintf("in %s, which has %d", workload, total), notes
	for i := range st.Causes {
		group := &st.Causes[i]
		first := &st.Pods[slices.IndexFunc(st.Pods, func(p view.ClusterPod) bool { return p.Ref == group.Pods[0] })]
		if err := c.deepen(ctx, o, first, detail); err != nil {
			return st, err
		}
	}
	return st, nil
}

// deepen adds what the pod's node knows: its crilens's own answer, or else a snapshot, or else the Node's events.
func (c *Client) deepen(ctx context.Context, o assess.Objects, pod *view.ClusterPod, detail Detail) error {
	if pod.Node == "" || o.Unreachable(pod.Node) && detail.Debug == nil {
		return nil
	}
	args := []string{"explain", fmt.Sprintf("--verbose=%t", detail.Verbose), "--", pod.Ref.UID}
	var own view.Explanation
	asked, err := c.askChart(ctx, o, pod.Node, &own, args...)
	switch {
	case asked && err == nil:
	case ctx.Err() != nil:
		return ctx.Err()
	case detail.Debug != nil:
		if err := c.snapshot(ctx, *detail.Debug, o, pod.Node, &own, args...); err != nil {
			return err
		}
	default:
		if err != nil {
			pod.Notes = append(pod.Notes, missing(err, "list and exec into the pods of namespace "+c.ChartNamespace, "the node's own answer, with the timeline"))
		}
		c.addNodeEvents(ctx, o, pod)
		return nil
	}
	pod.Explanation = own
	return nil
}

func (c *Client) addNodeEvents(ctx context.Context, o assess.Objects, pod *view.ClusterPod) {
	if unseen(o, *pod) {
		pod.Notes = append(pod.Notes, offerDebug(o, []string{pod.Node}, "kubectl crilens explain -n "+pod.Ref.Namespace+" "+pod.Ref.Name))
	}
	if pod.Step == "" {
		return
	}
	events, err := c.events(ctx, metav1.NamespaceSystem, "source=crilens,involvedObject.kind=Node,"+equals("involvedObject.name", pod.Node),
		func(*corev1.Event) bool { return true })
	if err != nil {
		pod.Notes = append(pod.Notes, missing(err, "list events in namespace kube-system", "the evidence from the node"))
	}
	assess.AddEvidence(pod, events)
}

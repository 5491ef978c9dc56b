package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// unsettled has the pods that something may be holding up. No other pod is kept, so memory does not grow with the cluster.
type unsettled struct {
	pods      map[types.UID]*corev1.Pod
	lastStart map[string]time.Time // as in assess.Objects
}

func newUnsettled() unsettled { return unsettled{map[types.UID]*corev1.Pod{}, map[string]time.Time{}} }

func (u unsettled) note(pod *corev1.Pod) {
	if assess.ReadyOrEnded(pod) {
		// A pod on the host's network runs no CNI plugin, and so shows nothing about the others.
		if start := assess.TrueSince(pod, corev1.PodReadyToStartContainers); !pod.Spec.HostNetwork && start.After(u.lastStart[pod.Spec.NodeName]) {
			u.lastStart[pod.Spec.NodeName] = start
		}
		if kube.PodStuckOf(pod).Type == "" {
			delete(u.pods, pod.UID)
			return
		}
	}
	pod.ManagedFields = nil
	u.pods[pod.UID] = pod
}

func (u unsettled) assess(o assess.Objects) (answers []view.ClusterPod) {
	for _, pod := range u.pods {
		if !o.Settled(pod) {
			answers = append(answers, o.Pod(pod))
		}
	}
	return answers
}

// Status says what holds up the pods of a scope. With debug, it takes a snapshot on the scope's node.
func (c *Client) Status(ctx context.Context, scope Scope, debug *Debug) (view.ClusterStatus, error) {
	pods, total := newUnsettled(), 0
	if _, err := c.EachPod(ctx, scope, func(pod *corev1.Pod) {
		total++
		pods.note(pod)
	}); err != nil {
		return view.ClusterStatus{}, err
	}
	o, notes := c.surroundings(ctx, scope, pods)
	if _, exists := o.Nodes[scope.Node]; scope.Node != "" && o.Nodes != nil && !exists && total == 0 {
		return view.ClusterStatus{}, fmt.Errorf("the cluster has no node %q", scope.Node)
	}
	if total == 0 {
		notes = append(notes, "there is no pod at all "+scope.String())
	}
	answers := pods.assess(o)
	var snapshot view.Status
	if debug != nil {
		if err := c.snapshot(ctx, *debug, o, scope.Node, &snapshot, "status"); err != nil {
			return view.ClusterStatus{}, err
		}
		o.Now, notes = snapshot.Time, append(notes, snapshot.Notes...)
	}
	for i := range answers {
		if j := slices.IndexFunc(snapshot.Pods, func(p view.Pod) bool { return p.Ref == answers[i].Ref }); j >= 0 {
			answers[i].Pod, answers[i].Source, answers[i].Time = snapshot.Pods[j], snapshot.Source, snapshot.Time
		}
	}
	st := statusOf(o, scope, answers, notes)
	for _, cause := range snapshot.NodeCauses {
		if len(cause.Pods) == 0 {
			st.NodeCauses = append(st.NodeCauses, view.ClusterNodeCause{Node: scope.Node, NodeCause: cause})
		}
	}
	return st, nil
}

func statusOf(o assess.Objects, scope Scope, pods []view.ClusterPod, notes []string) view.ClusterStatus {
	st := o.Status(pods, scope.Namespace == "" || scope.Node != "")
	st.Scope, st.Notes = scope.String(), notes
	unwatched := sets.New[string]()
	for _, pod := range pods {
		if pod.Cause != nil && unseen(o, pod) {
			unwatched.Insert(pod.Node)
		}
	}
	// A crilens that has just started warns of pods before it sets the node's condition.
	for _, pod := range pods {
		if pod.Warned {
			unwatched.Delete(pod.Node)
		}
	}
	if nodes := sets.List(unwatched); len(nodes) > 0 {
		st.Notes = append(st.Notes, offerDebug(o, nodes, "kubectl crilens status "+scope.namespaceFlag()+" --node "+nodes[0]))
	}
	return st
}

func (s Scope) namespaceFlag() string {
	if s.Namespace == "" {
		return "-A"
	}
	return "-n " + s.Namespace
}

// unseen reports whether a look at the pod's node could name a cause that the API does not show.
func unseen(o assess.Objects, pod view.ClusterPod) bool {
	_, exists := o.Nodes[pod.Node]
	return pod.Source == view.API && !pod.Warned && pod.Node != "" && (exists || o.Nodes == nil) && !o.Watched(pod.Node) &&
		(pod.Cause == nil && pod.Doing != "" || pod.Cause != nil && pod.Cause.Code == diagnose.Unknown)
}

func offerDebug(o assess.Objects, nodes []string, command string) string {
	where := english.PluralWord(len(nodes), "node", "") + " " + safetext.Some(nodes, 3)
	finding := "there is no sign of crilens on "
	if o.Nodes == nil {
		finding = "no crilens has named a cause on "
	}
	return finding + where + `; to look there with a short-lived pod that runs as root: "` + command + ` --debug-node"`
}

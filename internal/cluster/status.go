package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// Status says what holds up the pods and workloads of a scope. With debug, it takes a snapshot on the scope's node.
func (c *Client) Status(ctx context.Context, scope Scope, debug *Debug) (view.ClusterStatus, error) {
	s := c.newSurvey(ctx, scope)
	if _, err := c.EachPod(ctx, scope, s.note); err != nil {
		return view.ClusterStatus{}, err
	}
	if scope.Node != "" && s.lacksNode() && len(s.arrived) == 0 {
		return view.ClusterStatus{}, fmt.Errorf("the cluster has no node %q", scope.Node)
	}
	s.readWorkloads(ctx)
	if s.readEvents(ctx); len(s.arrived) == 0 {
		s.notes = append(s.notes, "there is no pod at all "+scope.String())
	}
	answers := s.assess(s.Pod)
	var snapshot view.Status
	if debug != nil {
		if err := c.snapshot(ctx, *debug, s.Objects, scope.Node, &snapshot, "status"); err != nil {
			return view.ClusterStatus{}, err
		}
		s.Now, s.notes = snapshot.Time, append(s.notes, snapshot.Notes...)
	}
	for i := range answers {
		if j := slices.IndexFunc(snapshot.Pods, func(p view.Pod) bool { return p.Ref == answers[i].Ref }); j >= 0 {
			answers[i].Pod, answers[i].Source, answers[i].Time = snapshot.Pods[j], snapshot.Source, snapshot.Time
		}
	}
	st := s.status(ctx, answers)
	for _, cause := range snapshot.NodeCauses {
		if len(cause.Pods) == 0 {
			st.NodeCauses = append(st.NodeCauses, view.ClusterNodeCause{Node: scope.Node, NodeCause: cause})
		}
	}
	return st, nil
}

// readWorkloads finds those that their pods may not tell of. A user who may not list them gets no note: most have nothing to add.
func (s *survey) readWorkloads(ctx context.Context) {
	s.workloads = nil
	for _, kind := range []string{"deployment", "statefulset", "daemonset", "job"} {
		if s.scope.Node == "" {
			_ = s.eachWorkload(ctx, kind, metav1.ListOptions{LabelSelector: s.scope.Selector}, func(w assess.Workload) {
				if w.LacksPods || w.Failed() {
					s.workloads = append(s.workloads, w)
				}
			})
		}
	}
}

func (s *survey) assess(judge func(*corev1.Pod) view.ClusterPod) (answers []view.ClusterPod) {
	for _, pod := range s.pods {
		if answer := judge(pod); s.Listed(pod, answer) {
			answers = append(answers, answer)
		}
	}
	return answers
}

// status groups the answers, and adds the workloads' own causes and the notes.
func (s *survey) status(ctx context.Context, pods []view.ClusterPod) view.ClusterStatus {
	st := s.Objects.Status(pods, s.workloads, s.scope.Namespace == "" || s.scope.Node != "")
	for i := range st.Causes {
		s.withhold(ctx, s.scope, &st.Causes[i].Cause)
	}
	for _, pod := range st.Pods {
		s.withhold(ctx, s.scope, cmp.Or(pod.Cause, &view.Cause{}))
	}
	st.Scope, st.Notes = s.scope.String(), s.notesOn(ctx, pods, "")
	return st
}

func (s Scope) namespaceFlag() string {
	if s.Namespace == "" {
		return "-A"
	}
	return "-n " + s.Namespace
}

// notesOn adds to the notes what could explain the pods whose cause is not known. asked names the pod, if one was asked about.
func (s *survey) notesOn(ctx context.Context, pods []view.ClusterPod, asked string) []string {
	unwatched := sets.New[string]()
	for _, pod := range pods {
		unknown := pod.Cause != nil && pod.Cause.Code == diagnose.Unknown
		if pod.Source != view.API || pod.Step != "" && pod.Cause == nil || pod.Node == "" || !unknown && (pod.Doing == "" || asked == "") {
			continue
		}
		if unknown {
			s.lacks(s.nodesErr, "list nodes", "which nodes are unreachable, stalled or without crilens")
		}
		if _, exists := s.Nodes[pod.Node]; exists && !s.Watched(pod.Node) {
			unwatched.Insert(pod.Node)
		}
	}
	// A crilens that has just started tells of pods before it sets the node's condition.
	for _, pod := range pods {
		if pod.Warned || slices.ContainsFunc(s.Events[types.UID(pod.Ref.UID)], func(e *corev1.Event) bool { return e.Source.Component == kube.Component }) {
			unwatched.Delete(pod.Node)
		}
	}
	nodes := sets.List(unwatched)
	if len(nodes) == 0 || !s.may(ctx, authorizationv1.ResourceAttributes{Verb: "create", Resource: "pods", Namespace: s.scope.Namespace}) {
		return slices.Clone(s.notes)
	}
	command := "status " + s.scope.namespaceFlag() + " --node " + nodes[0]
	if asked != "" {
		command = "explain " + s.scope.namespaceFlag() + " " + asked
	}
	return append(slices.Clone(s.notes), fmt.Sprintf(`there is no sign of crilens on %s %s; to look there with a short-lived pod that runs as root: "kubectl crilens %s --debug-node"`,
		english.PluralWord(len(nodes), "node", ""), safetext.Some(nodes, 3), command))
}

package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/logtext"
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
		return c.explainDeleted(ctx, namespace, name, detail)
	}
	if err != nil {
		return view.ClusterPod{}, err
	}
	s := c.newSurvey(ctx, Scope{Namespace: namespace, Node: pod.Spec.NodeName})
	s.pods[pod.UID] = pod
	s.readEvents(ctx)
	answer := s.Pod(pod)
	// This user cannot see whether the node is cordoned. It seldom is, so a right that is missing for this gets no note.
	if blocked, notes := answer.Pod, s.notes; s.Nodes == nil && answer.Cause == nil && s.BlockEviction(pod, &blocked) {
		s.notes = append(notes, "if its node is being drained, "+blocked.Cause.Summary)
	} else {
		s.notes = notes
	}
	err = s.deepen(ctx, pod, &answer, detail)
	answer.Notes = append(answer.Notes, s.notesOn(ctx, []view.ClusterPod{answer}, name)...)
	return answer, err
}

// ExplainWorkload says what keeps a workload from its goal, and goes into detail for the first pod with each cause.
func (c *Client) ExplainWorkload(ctx context.Context, namespace string, target assess.Target, detail Detail) (view.ClusterStatus, error) {
	s := c.newSurvey(ctx, Scope{Namespace: namespace})
	if _, err := c.EachPod(ctx, s.scope, func(pod *corev1.Pod) {
		if target.Has(pod) {
			s.note(pod)
		}
	}); err != nil {
		return view.ClusterStatus{}, err
	}
	s.readEvents(ctx)
	goal, _, err := s.readGoal(ctx, target)
	if err != nil {
		return view.ClusterStatus{}, err
	}
	return s.explain(ctx, s.assess(s.Pod), goal, detail)
}

// readGoal judges the workload. Where that cannot be read, its pods and events still tell most. The error is for one of
// which there is no sign at all.
func (s *survey) readGoal(ctx context.Context, target assess.Target) (goal view.Goal, mayExist bool, err error) {
	namespace, known, unread := s.scope.Namespace, false, error(nil)
	w := assess.Workload{Goal: s.podsGoal("Ready"), LacksPods: true}
	w.Kind, w.Name = target.Kind, target.Name
	if assess.WorkloadKinds[target.Kind] != "" {
		unread = s.eachWorkload(ctx, target.Kind, metav1.ListOptions{FieldSelector: equals("metadata.name", target.Name)}, func(found assess.Workload) { w, known = found, true })
		w.Reached = w.Reached && known // how many pods it wants is not known
	}
	if s.workloads = []assess.Workload{w}; w.Kind == "CronJob" && w.LacksPods {
		_ = s.eachWorkload(ctx, "job", metav1.ListOptions{}, func(job assess.Workload) {
			if target.Controls(job.Kind, job.Name) && !job.Created.Before(s.workloads[0].Created) {
				s.workloads[0], w.State, w.Reached = job, "has made Job "+job.Name+", and that "+job.State, job.Reached
			}
		})
	}
	switch {
	case known || len(s.arrived) > 0 || len(s.Objects.Status(nil, s.workloads, false).Causes) > 0:
		s.lacks(unread, "list "+target.Kind+"s", "how many pods it wants")
	case assess.WorkloadKinds[target.Kind] == "":
		err = fmt.Errorf("no pod in namespace %s belongs to %q; if %q is a namespace, give it with -n", namespace, target, target.Kind)
	case unread != nil:
		err = fmt.Errorf("no pod in namespace %s belongs to %q; %s", namespace, target, missing(unread, "list "+target.Kind+"s", "whether it exists, and why it has none"))
	default:
		err = fmt.Errorf("no %s %q in namespace %s", target.Kind, target.Name, namespace)
	}
	return w.Goal, known || unread != nil, err
}

// podsGoal judges the pods alone. state names where they should be.
func (s *survey) podsGoal(state string) view.Goal {
	there := 0
	for _, arrived := range s.arrived {
		if arrived {
			there++
		}
	}
	return view.Goal{
		Owner: view.Owner{Namespace: s.scope.Namespace}, Reached: there > 0 && there == len(s.arrived),
		State: fmt.Sprintf("has %d of %s %s", there, english.Plural(len(s.arrived), "pod", ""), state),
	}
}

// ExplainNode says what stalls a node and its pods or, if it is cordoned, what keeps each pod on it. A user who may not
// list all pods is told of those in the namespace.
func (c *Client) ExplainNode(ctx context.Context, namespace string, target assess.Target, detail Detail) (view.ClusterStatus, error) {
	name := target.Name
	s := c.newSurvey(ctx, Scope{Node: name})
	node := s.Nodes[name]
	if s.lacksNode() {
		return view.ClusterStatus{}, fmt.Errorf("the cluster has no node %q", name)
	}
	var flags assess.DrainFlags
	note := func(pod *corev1.Pod) {
		if flags.Add(pod); !node.Cordoned || assess.Drained(pod) {
			s.note(pod)
		}
	}
	_, err := c.EachPod(ctx, s.scope, note)
	if apierrors.IsForbidden(err) {
		s.scope.Namespace = namespace
		_, err = c.EachPod(ctx, s.scope, note)
	}
	if err != nil {
		return view.ClusterStatus{}, err
	}
	s.readEvents(ctx)
	judge := s.Pod
	if node.Cordoned {
		judge, s.notes = s.Draining, append(s.notes, flags.Notes()...)
	}
	if s.lacks(s.nodesErr, "list nodes", "whether it is cordoned or stalled"); s.scope.Namespace != "" {
		s.notes, s.nodesErr = append(s.notes, "only the pods in namespace "+namespace+" were read"), nil
	}
	return s.explain(ctx, s.assess(judge), s.NodeGoal(name, len(s.arrived)), detail)
}

func (s *survey) explain(ctx context.Context, pods []view.ClusterPod, goal view.Goal, detail Detail) (view.ClusterStatus, error) {
	st := s.status(ctx, pods)
	for _, object := range s.pods {
		at := slices.IndexFunc(st.Pods, func(p view.ClusterPod) bool { return p.Ref.UID == string(assess.EventUID(object)) })
		// If no pod has a cause, the first shows what they all wait for.
		if at < 0 || (at > 0 || len(st.Causes) > 0) && !slices.ContainsFunc(st.Causes, func(g view.CauseGroup) bool { return slices.Index(g.Pods, st.Pods[at].Ref) == 0 }) {
			continue
		}
		if err := s.deepen(ctx, object, &st.Pods[at], detail); err != nil {
			return st, err
		}
	}
	if len(st.Causes) == 0 {
		st = s.status(ctx, st.Pods) // the node may have named one
	}
	st.Scope, st.Goals, st.Notes = "", []view.Goal{goal}, s.notesOn(ctx, st.Pods, "")
	return st, nil
}

// deepen adds what the pod's node knows: its crilens's own answer, or else a snapshot, or else the Node's events. Then it
// adds what the container at fault has printed.
func (s *survey) deepen(ctx context.Context, object *corev1.Pod, pod *view.ClusterPod, detail Detail) error {
	var own view.Explanation
	if pod.Node != "" && (!s.Unreachable(pod.Node) || detail.Debug != nil) {
		args := []string{"explain", fmt.Sprintf("--verbose=%t", detail.Verbose), "--", pod.Ref.UID}
		asked, err := askChart(ctx, s.Client, pod.Node, func(_ string, e view.Explanation) { own = e }, args...)
		switch {
		case own.Source != "":
		case ctx.Err() != nil:
			return ctx.Err()
		case detail.Debug != nil:
			if err := s.snapshot(ctx, *detail.Debug, s.Objects, pod.Node, &own, args...); err != nil {
				return err
			}
		case asked.any:
			pod.Warned = true // at least, the node has a crilens
			s.lacks(cmp.Or(err, asked.failures[pod.Node]), "exec into the pods of namespace "+s.ChartNamespace, "the node's own answer, with the timeline")
		}
	}
	// A node reads no event, claim or budget, so the API server may show more than it does.
	known := func(c *view.Cause) bool { return c != nil && c.Code != diagnose.Unknown }
	if own.Source != "" && (known(own.Cause) && (pod.Cause == nil || !slices.Contains(toldByEvents, pod.Cause.Code)) || !known(pod.Cause)) {
		pod.Explanation = own
	} else if pod.Step != "" && pod.Cause != nil {
		events, err := s.events(ctx, metav1.NamespaceSystem, "source=crilens,involvedObject.kind=Node,"+equals("involvedObject.name", pod.Node))
		s.lacks(err, "list events in namespace kube-system", "the evidence from the node")
		assess.AddEvidence(pod, events)
	}
	if s.addOutput(ctx, object, pod); pod.Cause != nil {
		s.withhold(ctx, s.scope, pod.Cause)
	}
	return nil
}

// toldByEvents are the causes of which the API server knows more than the node.
var toldByEvents = []view.Code{"claim-unbound", "eviction-blocked", "liveness-failed"}

// addOutput quotes the line that says most in an init container's log, or in that to which the advice points, with the reader's own rights.
func (s *survey) addOutput(ctx context.Context, object *corev1.Pod, pod *view.ClusterPod) {
	const logLimit, logBytes = 3 * time.Second, 64 << 10
	cause := cmp.Or(pod.Cause, &view.Cause{})
	if !strings.Contains(cause.Command, " logs ") && !evidence.IsInit(object, pod.Container) || pod.Container == "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, logLimit)
	defer cancel()
	log, err := s.core.Pods(object.Namespace).GetLogs(object.Name, &corev1.PodLogOptions{
		Container: pod.Container, Previous: strings.HasSuffix(cause.Command, "--previous"), TailLines: new(int64(logtext.MaxLines)), LimitBytes: new(int64(logBytes)),
	}).DoRaw(ctx)
	if apierrors.IsForbidden(err) {
		s.lacks(err, "get pods/log", "what the container has printed")
	}
	if q, printed := evidence.QuoteOutput(pod.Container, strings.Split(string(log), "\n")); printed && err == nil {
		s.AddOutput(object, &pod.Pod, q)
	}
}

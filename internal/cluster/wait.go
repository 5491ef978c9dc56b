package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// A Condition is what is waited for.
type Condition string

// The conditions.
const (
	Ready    Condition = "ready"
	Complete Condition = "complete"
	Deleted  Condition = "deleted"
)

// standsAfter is how long a fault must last to end a wait, as what a pod lacks may be further down the same manifest.
// A container that has been restarted must run as long.
const standsAfter = 10 * time.Second

var errReached = errors.New("reached")

// A Wait follows a pod, a workload or the pods of a selector to their goal.
type Wait struct {
	Scope Scope
	// Target is zero for a selector.
	Target   assess.Target
	For      Condition
	Timeout  time.Duration
	FailFast bool
	// Show is called every second, and Fail in its place while the API server is away.
	Show func(view.ClusterStatus) error
	Fail func(time.Time, error) error

	// survey is the latest, and status what it showed.
	survey *survey
	status view.ClusterStatus
	// first has the pods that were there at the beginning. One that takes the name of a deleted pod is not waited for.
	first sets.Set[types.UID]
	// newest is the pod that was made last, and faultSince when a fault of its revision was first seen.
	newest     *corev1.Pod
	faultSince time.Time
	// restarted is when a container last began to run again. One in a crash loop is Ready for a moment each time.
	restarted time.Time
	// restarts has the count of each container that was seen running, by the pod's UID and its name.
	restarts map[string]int32
}

// Wait returns the last status. Unless the goal was reached, that is an explanation, and the error says why the wait ended.
func (c *Client) Wait(ctx context.Context, w *Wait) (view.ClusterStatus, error) {
	if w.restarts = map[string]int32{}; w.Target.Kind == "pod" {
		w.Scope.Pod = w.Target.Name
	}
	limited, cancel := context.WithTimeout(ctx, w.Timeout)
	defer cancel()
	err := c.keepFollowing(limited, follower{w.Scope, w.note, w.frame, w.Fail})
	if errors.Is(err, errReached) {
		return w.status, nil
	}
	if err = cmp.Or(ctx.Err(), err, fmt.Errorf("timed out after %s", safetext.Duration(w.Timeout))); w.survey == nil || ctx.Err() != nil {
		return view.ClusterStatus{}, err
	}
	ctx, cancel = context.WithTimeout(ctx, execLimit)
	defer cancel()
	w.survey.readOnDemand(ctx)
	if explained, failed := w.survey.explain(ctx, w.survey.assess(w.survey.Pod), w.status.Goals[0], Detail{}); failed == nil {
		return explained, err
	}
	return w.status, err
}

func (w *Wait) ofWorkload() bool { return w.Target.Kind != "" && w.Target.Kind != "pod" }

func (w *Wait) note(s *survey, pod *corev1.Pod) {
	if w.ofWorkload() && !w.Target.Has(pod) || w.For == Deleted && !w.ofWorkload() && w.first != nil && !w.first.Has(pod.UID) {
		return
	}
	if w.For == Complete {
		s.goal = func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodSucceeded }
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if key := string(pod.UID) + c.Name; c.RestartCount > w.restarts[key] && c.State.Running != nil {
			// The node's clock may differ from this machine's, and so serves only for what came before the wait.
			at := time.Now()
			if w.first == nil {
				at = c.State.Running.StartedAt.Time
			}
			w.restarts[key], w.restarted = c.RestartCount, assess.Later(w.restarted, at)
		}
	}
	if s.note(pod); w.newest == nil || !pod.CreationTimestamp.Before(&w.newest.CreationTimestamp) {
		w.newest = pod
	}
}

func (w *Wait) frame(ctx context.Context, s *survey, _ bool) error {
	goal, err := w.judge(ctx, s)
	if err != nil && w.survey == nil || ctx.Err() != nil {
		return err // only at first is it a mistake that the thing does not exist
	}
	if w.first == nil {
		w.first = sets.KeySet(s.arrived)
	}
	w.survey, w.status = s, s.status(ctx, s.assess(s.Pod))
	w.status.Scope, w.status.Goals = "", []view.Goal{goal}
	switch err := w.Show(w.status); {
	case err != nil:
		return err
	case goal.Reached:
		return errReached
	case w.For == Deleted:
		return nil
	}
	return w.hopeless(s)
}

func (w *Wait) judge(ctx context.Context, s *survey) (goal view.Goal, err error) {
	exists := len(s.arrived) > 0
	if w.ofWorkload() {
		var mayExist bool
		goal, mayExist, err = s.readGoal(ctx, w.Target)
		exists = exists || mayExist
	} else {
		goal = s.podsGoal(map[Condition]string{Ready: "Ready", Complete: "complete"}[w.For])
		goal.Kind, goal.Name = cmp.Or(w.Target.Kind, "selector"), cmp.Or(w.Target.Name, w.Scope.Selector)
	}
	unsteady := w.For == Ready && goal.Reached && s.Now.Sub(w.restarted).Abs() < standsAfter
	if w.Target.Kind == "pod" {
		if goal.State = map[bool]string{true: "is ", false: "is not "}[goal.Reached] + string(w.For); !exists {
			goal.State, err = "does not exist", fmt.Errorf("no pod %q in namespace %s", w.Target.Name, w.Scope.Namespace)
		}
	}
	switch {
	case unsteady:
		goal.Reached, goal.State = false, goal.State+", but a container has just been restarted"
	case w.For != Deleted:
	case exists && w.Target.Kind == "pod":
		goal.Reached, goal.State = false, "is still there"
	case exists:
		goal.Reached, goal.State, err = false, "is still there, with "+english.Plural(len(s.arrived), "pod", ""), nil
	case !w.ofWorkload() || assess.WorkloadKinds[w.Target.Kind] != "":
		goal.Reached, goal.State, err = true, "is gone", nil
	case w.first != nil: // an object of another kind is known only by its pods
		goal.Reached, goal.State, err = true, "has no pod left", nil
	}
	return goal, err
}

// hopeless returns an error once the goal cannot be reached any more or, with FailFast, not by waiting.
func (w *Wait) hopeless(s *survey) error {
	if len(s.workloads) > 0 && (s.workloads[0].Failed() || s.workloads[0].Overdue) {
		return fmt.Errorf("%s has given up", w.Target)
	}
	// Only a StatefulSet and the kubelet make a pod again under the same name.
	if w.Target.Kind == "pod" && len(s.arrived) == 0 && !slices.Contains([]string{"StatefulSet", "Node"}, view.OwnerOf(w.newest).Kind) {
		return fmt.Errorf("pod %s was deleted", w.Target.Name)
	}
	// The fault of a pod that a rollout is replacing does not count.
	revision := func(pod *corev1.Pod) string {
		return pod.Labels[view.TemplateHash] + pod.Labels[appsv1.ControllerRevisionHashLabelKey]
	}
	current := map[string]bool{}
	for _, pod := range s.pods {
		if pod.Status.Phase == corev1.PodFailed && pod.DeletionTimestamp == nil && (w.Target.Kind == "pod" || view.OwnerOf(pod) == view.Owner{}) {
			return fmt.Errorf("pod %s has failed", pod.Name)
		}
		current[string(assess.EventUID(pod))] = !evidence.Ready(pod) && (!w.ofWorkload() || revision(pod) == revision(w.newest))
	}
	at := slices.IndexFunc(w.status.Causes, func(g view.CauseGroup) bool {
		return g.Lasting && (len(g.Pods) == 0 || slices.ContainsFunc(g.Pods, func(pod view.PodRef) bool { return current[pod.UID] }))
	})
	if at < 0 || !w.FailFast {
		w.faultSince = time.Time{}
	} else if w.faultSince = cmp.Or(w.faultSince, s.Now); s.Now.Sub(w.faultSince) >= standsAfter {
		return fmt.Errorf("waiting will not mend %s", w.status.Causes[at].Code)
	}
	return nil
}

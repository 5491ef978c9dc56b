package assess

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
)

// A Workload is how far a controller has come with its goal.
type Workload struct {
	view.Goal
	Created time.Time
	// LacksPods is set if it should make more. failure is why a Job has given up.
	LacksPods bool
	// Overdue is set once a Deployment's latest rollout has passed its progress deadline.
	Overdue bool
	failure *batchv1.JobCondition
}

// Failed reports whether it is a Job that has given up.
func (w Workload) Failed() bool { return w.failure != nil }

// WorkloadOf judges one of Kubernetes' own kinds of workload.
func WorkloadOf(object runtime.Object) (w Workload) {
	meta := object.(metav1.Object)
	w.Namespace, w.Name, w.Created = meta.GetNamespace(), meta.GetName(), meta.GetCreationTimestamp().Time
	// Reached agrees with "kubectl rollout status". An available pod has been Ready for minReadySeconds.
	replicas := func(kind string, observed int64, wanted, made, updated, ready, available int32) {
		w.Kind, w.LacksPods, w.Reached = kind, min(made, updated) < wanted, min(updated, available) >= wanted && made <= updated
		if w.State = fmt.Sprintf("has %d of %s Ready", ready, english.Plural(int(wanted), "pod", "")); updated < made {
			w.State += fmt.Sprintf(", and is rolling out, with %d new and %d old", updated, made-updated)
		} else if available < min(ready, wanted) {
			w.State += ", and waits out minReadySeconds"
		}
		if observed < meta.GetGeneration() {
			w.State, w.Reached = w.State+"; its controller has not seen its latest change", false
		}
	}
	rests := func(set bool, state string) {
		if set {
			w.State, w.LacksPods, w.Reached = state, false, false
		}
	}
	switch o := object.(type) {
	case *appsv1.Deployment:
		replicas("Deployment", o.Status.ObservedGeneration, *o.Spec.Replicas, o.Status.Replicas, o.Status.UpdatedReplicas, o.Status.ReadyReplicas, o.Status.AvailableReplicas)
		if o.Status.ObservedGeneration >= o.Generation && slices.ContainsFunc(o.Status.Conditions, func(c appsv1.DeploymentCondition) bool { return c.Reason == "ProgressDeadlineExceeded" }) {
			w.State, w.Overdue, w.Reached = w.State+"; its progress deadline has passed", true, false
		}
		rests(o.Spec.Paused && !w.Reached, `is paused until "kubectl rollout resume", and `+w.State)
	case *appsv1.ReplicaSet:
		replicas("ReplicaSet", o.Status.ObservedGeneration, *o.Spec.Replicas, o.Status.Replicas, o.Status.Replicas, o.Status.ReadyReplicas, o.Status.AvailableReplicas)
	case *appsv1.StatefulSet:
		s, held := o.Status, int32(0)
		if rolling := o.Spec.UpdateStrategy.RollingUpdate; rolling != nil {
			held = min(ptr.Deref(rolling.Partition, 0), s.Replicas-s.UpdatedReplicas)
		}
		replicas("StatefulSet", s.ObservedGeneration, *o.Spec.Replicas, s.Replicas, s.UpdatedReplicas+held, s.ReadyReplicas, s.ReadyReplicas)
		switch {
		case held > 0:
			w.State += "; its partition keeps " + english.Plural(int(held), "pod", "") + " on the old template"
		case o.Spec.UpdateStrategy.Type == appsv1.OnDeleteStatefulSetStrategyType && s.UpdatedReplicas < s.Replicas:
			w.State += "; it updates a pod only when you delete that"
		case s.UpdatedReplicas == 0 && s.ReadyReplicas < s.Replicas:
			w.State += "; it waits for its old pods to be Ready, so delete one that the old template has broken"
		}
	case *appsv1.DaemonSet:
		s := o.Status
		replicas("DaemonSet", s.ObservedGeneration, s.DesiredNumberScheduled, s.CurrentNumberScheduled, s.UpdatedNumberScheduled, s.NumberReady, s.NumberAvailable)
		rests(s.DesiredNumberScheduled == 0 && w.Reached, "has no node that fits its selector and tolerations: "+wantedLabels(&o.Spec.Template.Spec))
	case *batchv1.CronJob:
		w.Kind, w.LacksPods, w.Reached, w.State = "CronJob", true, true, "has no Job yet; its schedule is "+safetext.Name(o.Spec.Schedule)
		rests(*o.Spec.Suspend, "is suspended")
	case *batchv1.Job:
		wanted := *cmp.Or(o.Spec.Completions, new(int32(1)))
		w.Kind, w.LacksPods = "Job", o.Status.Active < min(*o.Spec.Parallelism, wanted-o.Status.Succeeded)
		w.State = fmt.Sprintf("has completed %d of %s", o.Status.Succeeded, english.Plural(int(wanted), "pod", ""))
		rests(*o.Spec.Suspend, "is suspended")
		for _, c := range o.Status.Conditions {
			if c.Status == corev1.ConditionTrue && c.Type == batchv1.JobComplete {
				w.State, w.LacksPods, w.Reached = "is complete", false, true
			} else if c.Status == corev1.ConditionTrue && c.Type == batchv1.JobFailed {
				w.State, w.LacksPods, w.failure = "has failed ("+safetext.Name(c.Reason)+")", false, &c
			}
		}
	}
	return w
}

// refusals are the API server's reasons not to make a pod, as far as they have only names and quantities.
var refusals = []struct {
	pattern          *regexp.Regexp
	advice, resource string
	// passing is set if the refusal may end with nobody acting.
	passing bool
}{
	{regexp.MustCompile(`exceeded quota: [\w.-]+, requested: \S+ used: \S+ limited: \S+`), "raise that quota, or ask for less", "resourcequotas", true},
	{regexp.MustCompile(`failed quota: [\w.-]+: must specify [\w.,;:/ -]+`), "give each container those requests and limits", "resourcequotas", false},
	{regexp.MustCompile(`(?:maximum|minimum) [\w-]+ usage per \w+ is \w+`), "keep within the namespace's LimitRange", "limitranges", false},
	{regexp.MustCompile(`serviceaccount "[\w.-]+" not found`), "create that service account, or correct serviceAccountName", "serviceaccounts", false},
	{regexp.MustCompile(`no PriorityClass with name [\w.-]+ was found|RuntimeClass "[\w.-]+" not found`), "create that class, or correct its name in the pod's template", "", false},
	{regexp.MustCompile(`violates PodSecurity "[\w:.]+"`), "change the pod's template to meet the namespace's level of Pod Security", "", false},
	{regexp.MustCompile(`admission webhook "[\w.-]+" denied the request|ValidatingAdmissionPolicy '[\w.-]+'`), "change the pod's template to meet that policy", "", false},
	{regexp.MustCompile(`failed calling webhook "[\w.-]+"`), "ask the cluster's operator to get that webhook's server running", "", true},
}

// workloadCause explains a workload whose pods do not: one that may not make them, or a Job that has failed and has none left.
func (o Objects) workloadCause(w Workload, hasFailedPod bool) (view.CauseGroup, bool) {
	g, target := view.CauseGroup{Owners: []view.Owner{w.Owner}}, Target{strings.ToLower(w.Kind), w.Name}
	if w.failure != nil {
		g.Cause, g.Since = view.Cause{Code: "container-failed", Failing: true, Summary: "the Job has given up: " + safetext.Message(w.failure.Message)}, w.failure.LastTransitionTime.Time
		advise(&g.Cause, "a failed Job has to be made anew; with restartPolicy Never it keeps its pods and their logs", "-n", w.Namespace, "describe", "jobs", w.Name)
		return g, !hasFailedPod
	}
	if !w.LacksPods {
		return g, false
	}
	// A pod that has been made since shows that the refusal is over.
	e := latest(o.FailedCreates.All(), func(e *corev1.Event) bool {
		return e.Namespace == w.Namespace && target.Controls(e.InvolvedObject.Kind, e.InvolvedObject.Name) && !LastSeen(e).Before(Later(w.Created, o.Newest[w.Owner.Family()]))
	})
	if e == nil {
		return g, false
	}
	q := quoteEvent(&corev1.Pod{}, e)
	g.Cause, g.Since = view.Cause{Code: "pod-not-created", Advice: "mend what the API server reports; the controller keeps trying"}, e.FirstTimestamp.Time
	for _, r := range refusals {
		if known := r.pattern.FindString(e.Message); known != "" {
			if q.Text, g.Advice, g.Lasting = safetext.Message(known), r.advice, !r.passing; r.resource != "" {
				advise(&g.Cause, r.advice+"; to see what there is", "-n", w.Namespace, "describe", r.resource)
			}
			break
		}
	}
	g.Summary, g.Quotes = "the API server refuses new pods: "+q.Text, []view.Quote{o.said(q.Quote)}
	g.Chain = []view.Hop{hop("", waitfor.Workload, e.InvolvedObject.Kind+" "+e.InvolvedObject.Name, ""), hop(waitfor.RefusedBy, waitfor.Policy, "admission", "")}
	return g, true
}

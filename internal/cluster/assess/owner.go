package assess

import (
	"regexp"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// OwnerOf names a pod's workload from the pod alone, since its users may have no right to read workloads.
func OwnerOf(pod *corev1.Pod) view.Owner {
	ref := metav1.GetControllerOfNoCopy(pod)
	if ref == nil || ref.Kind == "Node" {
		return view.Owner{}
	}
	owner := view.Owner{Kind: safetext.Name(ref.Kind), Namespace: pod.Namespace, Name: safetext.Name(ref.Name)}
	if name, hashed := strings.CutSuffix(owner.Name, "-"+pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey]); hashed && ref.Kind == "ReplicaSet" {
		owner.Kind, owner.Name = "Deployment", name
	}
	return owner
}

// Family is one for all the Jobs of a CronJob. Any other workload is its own.
func Family(owner view.Owner) view.Owner {
	if i := strings.LastIndexByte(owner.Name, '-'); owner.Kind == "Job" && i > 0 && scheduledMinute.MatchString(owner.Name[i+1:]) {
		owner.Kind, owner.Name = "CronJob", owner.Name[:i]
	}
	return owner
}

// A Target is a pod, a node or a workload as the user has named it. Kind is in lower case.
type Target struct{ Kind, Name string }

// WorkloadKinds has each kind that Kubernetes itself has, and its short name. Any other kind of controller works too.
var WorkloadKinds = map[string]string{
	"deployment": "deploy", "statefulset": "sts", "daemonset": "ds", "replicaset": "rs", "replicationcontroller": "rc", "job": "job", "cronjob": "cj",
}

// ParseTarget reads POD or KIND/NAME, with the kind spelt in any of kubectl's ways.
func ParseTarget(text string) Target {
	kind, name, hasKind := strings.Cut(text, "/")
	kind, _, _ = strings.Cut(strings.ToLower(kind), ".")
	switch {
	case !hasKind:
		return Target{"pod", text}
	case kind == "po" || kind == "pods":
		return Target{"pod", name}
	case kind == "no" || kind == "nodes":
		return Target{"node", name}
	}
	for long, short := range WorkloadKinds {
		if kind == short || kind == long+"s" {
			kind = long
		}
	}
	return Target{kind, name}
}

func (t Target) String() string { return t.Kind + "/" + t.Name }

// Has reports whether the pod belongs to the workload.
func (t Target) Has(pod *corev1.Pod) bool {
	ref, owner := metav1.GetControllerOfNoCopy(pod), OwnerOf(pod)
	switch {
	case ref == nil:
		return false
	case t.Kind == "deployment":
		return owner.Kind == "Deployment" && owner.Name == t.Name
	}
	return t.Controls(ref.Kind, ref.Name)
}

var (
	// templateHash has no vowels, and scheduledMinute counts from 1970.
	templateHash    = regexp.MustCompile(`^[bcdfghjklmnpqrstvwxz2456789]{5,10}$`)
	scheduledMinute = regexp.MustCompile(`^\d{8,}$`)
)

// Controls reports whether an object is the workload, or by its name one that the workload has made.
func (t Target) Controls(kind, name string) bool {
	suffix, derived := strings.CutPrefix(name, t.Name+"-")
	return strings.EqualFold(kind, t.Kind) && name == t.Name ||
		derived && t.Kind == "deployment" && kind == "ReplicaSet" && templateHash.MatchString(suffix) ||
		derived && t.Kind == "cronjob" && kind == "Job" && scheduledMinute.MatchString(suffix)
}

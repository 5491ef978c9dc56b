package assess

import (
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/view"
)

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
	ref, owner := metav1.GetControllerOfNoCopy(pod), view.OwnerOf(pod)
	switch {
	case ref == nil:
		return false
	case t.Kind == "deployment":
		return owner.Kind == "Deployment" && owner.Name == t.Name
	}
	return t.Controls(ref.Kind, ref.Name)
}

// templateHash has no vowels.
var templateHash = regexp.MustCompile(`^[bcdfghjklmnpqrstvwxz2456789]{5,10}$`)

// Controls reports whether an object is the workload, or by its name one that the workload has made.
func (t Target) Controls(kind, name string) bool {
	suffix, derived := strings.CutPrefix(name, t.Name+"-")
	return strings.EqualFold(kind, t.Kind) && name == t.Name ||
		derived && t.Kind == "deployment" && kind == "ReplicaSet" && templateHash.MatchString(suffix) ||
		t.Kind == "cronjob" && view.Owner{Kind: kind, Name: name}.Family() == view.Owner{Kind: "CronJob", Name: t.Name}
}

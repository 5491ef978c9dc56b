package view

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

// Owner is the workload that a pod belongs to.
type Owner struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// TemplateHash is the label with which a Deployment tells its ReplicaSets apart.
const TemplateHash = "pod-template-hash"

// OwnerOf names a pod's workload from the pod alone, since its users may have no right to read workloads.
func OwnerOf(pod *corev1.Pod) Owner {
	ref := metav1.GetControllerOfNoCopy(pod)
	if ref == nil || ref.Kind == "Node" {
		return Owner{}
	}
	owner := Owner{Kind: safetext.Name(ref.Kind), Namespace: pod.Namespace, Name: safetext.Name(ref.Name)}
	if name, hashed := strings.CutSuffix(owner.Name, "-"+pod.Labels[TemplateHash]); hashed && ref.Kind == "ReplicaSet" {
		owner.Kind, owner.Name = "Deployment", name
	}
	return owner
}

// Family is one for all the Jobs of a CronJob. Any other workload is its own.
func (owner Owner) Family() Owner {
	if i := strings.LastIndexByte(owner.Name, '-'); owner.Kind == "Job" && i > 0 && scheduledMinute().MatchString(owner.Name[i+1:]) {
		owner.Kind, owner.Name = "CronJob", owner.Name[:i]
	}
	return owner
}

// scheduledMinute counts from 1970.
var scheduledMinute = lazy.Regexp(`^\d{8,}$`)

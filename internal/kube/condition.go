package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
)

const (
	// PodStuck is on a pod while one of its steps is past its budget. It is never False.
	PodStuck corev1.PodConditionType = "PodStuck"
	// RuntimeStalled is on each node that crilens watches, and True while no pod can start there.
	RuntimeStalled corev1.NodeConditionType = "RuntimeStalled"
)

var acronyms = []string{"cni", "cpu", "csi", "nri", "oci"}

// ConditionReason writes the code of a cause in the CamelCase of Kubernetes reasons: cni-hung is CNIHung.
func ConditionReason(code string) string {
	var reason strings.Builder
	for word := range strings.FieldsFuncSeq(code, func(r rune) bool { return r == '-' }) {
		capitals := 1
		if slices.Contains(acronyms, word) {
			capitals = len(word)
		}
		reason.WriteString(strings.ToUpper(word[:capitals]) + word[capitals:])
	}
	return reason.String()
}

var reasonWord = lazy.Regexp(strings.ToUpper(strings.Join(acronyms, "|")) + "|[A-Z][a-z0-9]*")

// CauseCode is the inverse of ConditionReason.
func CauseCode(reason string) string {
	return strings.ToLower(strings.Join(reasonWord().FindAllString(reason, -1), "-"))
}

// PodStuckOf returns the pod's PodStuck condition, which is zero if it has none.
func PodStuckOf(pod *corev1.Pod) corev1.PodCondition { return evidence.Condition(pod, PodStuck) }

// GatedOnPodStuck reports whether that condition would decide if the pod is Ready. Such a pod never gets it.
func GatedOnPodStuck(pod *corev1.Pod) bool {
	return slices.Contains(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: PodStuck})
}

// SetPodStuck gives the pod that condition, or removes it if stuck is zero. A pod that is gone is no error.
func (c *Client) SetPodStuck(ctx context.Context, pod *corev1.Pod, stuck corev1.PodCondition) (err error) {
	element := fmt.Appendf(nil, `{"type":%q,"$patch":"delete"}`, PodStuck)
	if stuck.Type != "" {
		if element, err = json.Marshal(stuck); err != nil {
			return err
		}
	}
	// The UID cannot be changed, so the patch fails on a later pod of the same name.
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"status":{"conditions":[%s]}}`, pod.UID, element)
	err = c.rest.Patch(types.StrategicMergePatchType).Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("status").
		Body(patch).Timeout(requestLimit).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// ClearPodStuck removes that condition from all of the node's pods.
func (c *Client) ClearPodStuck(ctx context.Context) error {
	var list corev1.PodList
	err := c.pods().Param("resourceVersion", liveVersion).Timeout(requestLimit).Do(ctx).Into(&list)
	for i := range list.Items {
		if pod := &list.Items[i]; PodStuckOf(pod).Type != "" {
			err = errors.Join(err, c.SetPodStuck(ctx, pod, corev1.PodCondition{}))
		}
	}
	return err
}

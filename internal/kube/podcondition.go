package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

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

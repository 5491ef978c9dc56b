package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Node reads the client's own Node.
func (c *Client) Node(ctx context.Context) (*corev1.Node, error) {
	var node corev1.Node
	err := c.rest.Get().Resource("nodes").Name(c.node).Timeout(requestLimit).Do(ctx).Into(&node)
	var minor uint32
	if _, err := fmt.Sscanf(node.Status.NodeInfo.KubeletVersion, "v1.%d", &minor); err == nil {
		c.kubeletMinor.Store(minor)
	}
	return &node, err
}

// KubeletMinor is the 35 of a kubelet 1.35, or zero if that is not known.
func (l *Link) KubeletMinor() uint {
	if client, err := l.Client(); err == nil {
		return uint(client.kubeletMinor.Load())
	}
	return 0
}

// Condition returns the node's condition of that type, which is zero if there is none.
func (c *Client) Condition(ctx context.Context, kind corev1.NodeConditionType) (corev1.NodeCondition, error) {
	node, err := c.Node(ctx)
	for _, condition := range node.Status.Conditions {
		if condition.Type == kind {
			return condition, nil
		}
	}
	return corev1.NodeCondition{}, err
}

// SetCondition adds or replaces one of the node's conditions.
func (c *Client) SetCondition(ctx context.Context, condition corev1.NodeCondition) error {
	element, err := json.Marshal(condition)
	if err != nil {
		return err
	}
	return c.patchConditions(ctx, string(element))
}

// RemoveCondition takes one of the node's conditions away, if it is there.
func (c *Client) RemoveCondition(ctx context.Context, kind corev1.NodeConditionType) error {
	return c.patchConditions(ctx, fmt.Sprintf(`{"type":%q,"$patch":"delete"}`, kind))
}

func (c *Client) patchConditions(ctx context.Context, element string) error {
	return c.rest.Patch(types.StrategicMergePatchType).Resource("nodes").Name(c.node).SubResource("status").
		Body([]byte(`{"status":{"conditions":[` + element + `]}}`)).Timeout(requestLimit).Do(ctx).Error()
}

// Images lists the images that the node's pods name. One that is invalid may hold a login, so they are not for showing.
func (c *Client) Images(ctx context.Context) (images []string, err error) {
	var list corev1.PodList
	err = c.pods().Timeout(requestLimit).Do(ctx).Into(&list)
	for _, pod := range list.Items {
		for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			images = append(images, container.Image)
		}
		for _, container := range pod.Spec.EphemeralContainers {
			images = append(images, container.Image)
		}
		for _, volume := range pod.Spec.Volumes {
			if volume.Image != nil {
				images = append(images, volume.Image.Reference)
			}
		}
	}
	return images, err
}

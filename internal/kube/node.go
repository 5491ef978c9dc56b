package kube

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Node reads the client's own Node.
func (c *Client) Node(ctx context.Context) (*corev1.Node, error) {
	var node corev1.Node
	return &node, c.rest.Get().Resource("nodes").Name(c.node).Timeout(requestLimit).Do(ctx).Into(&node)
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

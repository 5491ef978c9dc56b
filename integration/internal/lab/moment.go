package lab

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// Moment watches a pod, and returns the time at which it satisfies a condition or, with none, is gone. Unlike the waits,
// which poll, it is exact enough to measure with.
func (n *Node) Moment(pod *corev1.Pod, satisfied func(*corev1.Pod) bool) time.Time {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	changes, err := n.Client.CoreV1().Pods(pod.Namespace).Watch(ctx, metav1.ListOptions{
		FieldSelector: "metadata.name=" + pod.Name, ResourceVersion: pod.ResourceVersion,
	})
	n.check(err, "watching pod "+pod.Name)
	defer changes.Stop()
	for change := range changes.ResultChan() {
		current, ok := change.Object.(*corev1.Pod)
		if ok && (satisfied == nil && change.Type == watch.Deleted || satisfied != nil && satisfied(current)) {
			return time.Now()
		}
	}
	n.t.Fatalf("the watch on pod %s ended first", pod.Name)
	return time.Time{}
}

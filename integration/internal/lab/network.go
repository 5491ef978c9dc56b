package lab

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// BreakNetwork leaves containerd with no CNI configuration, and returns once the kubelet has noticed.
func (n *Node) BreakNetwork() *Fault {
	n.t.Helper()
	n.requirePrivate("a node without a network")
	const file = cniConfigDir + "/10-lab.conflist"
	config := n.ReadFile(file)
	n.Remove(file)
	f := n.newFault(func() { n.WriteFile(file, config) })
	n.Eventually("the node is NotReady", func() error {
		node, err := n.Client.CoreV1().Nodes().Get(context.Background(), NodeName, metav1.GetOptions{})
		if err == nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		}) {
			err = errors.New("it is Ready")
		}
		return err
	})
	return f
}

package diagnose

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// StatusOf returns the API's status of one of the pod's containers, which is zero if there is none.
func StatusOf(pod *corev1.Pod, container string) corev1.ContainerStatus {
	for _, list := range [][]corev1.ContainerStatus{pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses} {
		for _, status := range list {
			if status.Name == container {
				return status
			}
		}
	}
	return corev1.ContainerStatus{}
}

// Sidecar reports whether an init container is meant to keep running.
func Sidecar(init *corev1.Container) bool {
	return init.RestartPolicy != nil && *init.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// Initializing reports whether the API shows the pod as waiting for an init container, as kubectl's "Init:0/1" does.
func Initializing(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.InitContainers, func(init corev1.Container) bool {
		if Sidecar(&init) {
			return false
		}
		exit := StatusOf(pod, init.Name).State.Terminated
		return exit == nil || exit.ExitCode != 0
	})
}

// HeldByFinalizer reports whether the kubelet is through with a deleted pod, and only finalizers keep it in the API.
func HeldByFinalizer(pod *corev1.Pod) bool {
	return len(pod.Finalizers) > 0 && pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0
}

// specs lists the pod's containers in the order in which the kubelet starts them; none if the API has no copy.
func (s Subject) specs() []corev1.Container {
	if s.API == nil {
		return nil
	}
	return slices.Concat(s.API.Spec.InitContainers, s.API.Spec.Containers)
}

// latest returns the newest attempt of a container.
func (p RuntimePod) latest(name string) (Container, bool) {
	for _, c := range slices.Backward(p.Containers) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// alive reports whether a sandbox or a container of the pod runs.
func (p RuntimePod) alive() bool {
	return slices.ContainsFunc(p.Sandboxes, func(s Sandbox) bool { return s.Ready }) ||
		slices.ContainsFunc(p.Containers, func(c Container) bool { return c.State == Running })
}

// listedAnew reports whether the runtime's lists are from this look.
func (n *Node) listedAnew() bool {
	return n.Runtime.Down == "" && n.Runtime.Silent == 0 && !n.Runtime.Listed.IsZero()
}

package scripted

import (
	"context"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// Pod does for one pod what the kubelet and the pod's user would. Its calls go through crilens.
type Pod struct {
	*corev1.Pod
	SandboxID, ContainerID string

	n *Node
	// source is the kubelet's word for where it got the pod from.
	source string
}

// Pod describes a pod of one container, of which nobody knows yet.
func (n *Node) Pod(namespace, name string, options ...lab.PodOption) *Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: namespace, Name: name, CreationTimestamp: metav1.Now(),
			UID: types.UID(fmt.Sprintf("00000000-0000-4000-8000-%012d", n.Runtime.serial.Add(1))),
		},
		Spec:   corev1.PodSpec{Containers: []corev1.Container{lab.Container(lab.App)}, RestartPolicy: corev1.RestartPolicyAlways},
		Status: corev1.PodStatus{Phase: corev1.PodPending},
	}
	for _, option := range options {
		option(pod)
	}
	return &Pod{Pod: pod, n: n, source: "file"}
}

// A Step is one thing that happens to a pod.
type Step func(*Pod, context.Context) error

// The steps of a life without trouble.
var (
	Birth = []Step{(*Pod).Create, (*Pod).RunSandbox, (*Pod).Pull, (*Pod).CreateContainer, (*Pod).StartContainer, (*Pod).ReportRunning}
	Death = []Step{(*Pod).Delete, (*Pod).StopContainer, (*Pod).StopSandbox, (*Pod).Remove}
)

// Do takes the steps, up to the first that fails.
func (p *Pod) Do(ctx context.Context, steps ...Step) error {
	for _, step := range steps {
		if err := step(p, ctx); err != nil {
			return fmt.Errorf("pod %.60q: %w", p.Name, err)
		}
	}
	return nil
}

func (p *Pod) config() *cri.PodSandboxConfig {
	return &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Namespace: p.Namespace, Name: p.Name, Uid: string(p.UID)},
		Labels:   p.labels(), Annotations: map[string]string{"kubernetes.io/config.source": p.source},
	}
}

// labels are the pod's own, and the one by which a kubelet finds what it has made.
func (p *Pod) labels() map[string]string {
	labels := map[string]string{"io.kubernetes.pod.uid": string(p.UID)}
	maps.Copy(labels, p.Labels)
	return labels
}

// Create adds the pod to the API. Without it, the pod is a static one.
func (p *Pod) Create(context.Context) error {
	p.source = "api"
	p.n.API.publish(watch.Added, p.Pod)
	return nil
}

func (p *Pod) RunSandbox(ctx context.Context) error {
	reply, err := p.n.CRI.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: p.config()})
	p.SandboxID = reply.GetPodSandboxId()
	return err
}

func (p *Pod) Pull(ctx context.Context) error {
	_, err := p.n.CRI.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: p.Spec.Containers[0].Image}, SandboxConfig: p.config()})
	return err
}

func (p *Pod) CreateContainer(ctx context.Context) error {
	spec := p.Spec.Containers[0]
	config := &cri.ContainerConfig{Metadata: &cri.ContainerMetadata{Name: spec.Name}, Labels: p.labels()}
	if spec.Lifecycle != nil && spec.Lifecycle.PreStop != nil {
		config.Annotations = map[string]string{"io.kubernetes.container.preStopHandler": "{}"}
	}
	reply, err := p.n.CRI.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: p.SandboxID, SandboxConfig: p.config(), Config: config})
	p.ContainerID = reply.GetContainerId()
	return err
}

func (p *Pod) StartContainer(ctx context.Context) error {
	_, err := p.n.CRI.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: p.ContainerID})
	return err
}

// Hook runs a postStart or a preStop hook: the calls are the same.
func (p *Pod) Hook(ctx context.Context) error {
	_, err := p.n.CRI.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: p.ContainerID, Cmd: []string{"hook"}})
	return err
}

func (p *Pod) Probe(ctx context.Context) error {
	_, err := p.n.CRI.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: p.ContainerID, Cmd: []string{"probe"}, Timeout: 1})
	return err
}

// ReportRunning writes the pod's status.
func (p *Pod) ReportRunning(context.Context) error {
	p.Status = corev1.PodStatus{Phase: corev1.PodRunning, ContainerStatuses: []corev1.ContainerStatus{{
		Name: p.Spec.Containers[0].Name, ContainerID: "scripted://" + p.ContainerID,
		State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
	}}}
	p.n.API.publish(watch.Modified, p.Pod)
	return nil
}

// Delete asks for the pod's deletion.
func (p *Pod) Delete(context.Context) error {
	p.DeletionTimestamp = new(metav1.Now())
	p.n.API.publish(watch.Modified, p.Pod)
	return nil
}

func (p *Pod) StopContainer(ctx context.Context) error {
	_, err := p.n.CRI.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: p.ContainerID, Timeout: 30})
	return err
}

func (p *Pod) StopSandbox(ctx context.Context) error {
	_, err := p.n.CRI.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: p.SandboxID})
	return err
}

// Remove takes the pod out of the API, and then out of the runtime.
func (p *Pod) Remove(ctx context.Context) error {
	p.Status = corev1.PodStatus{Phase: corev1.PodSucceeded}
	p.n.API.publish(watch.Deleted, p.Pod)
	return p.RemoveFromRuntime(ctx)
}

// RemoveFromRuntime removes the pod's container and sandbox, which is all there is of a static pod.
func (p *Pod) RemoveFromRuntime(ctx context.Context) error {
	if p.ContainerID != "" {
		if _, err := p.n.CRI.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: p.ContainerID}); err != nil {
			return err
		}
	}
	_, err := p.n.CRI.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: p.SandboxID})
	return err
}

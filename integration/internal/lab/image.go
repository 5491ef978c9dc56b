package lab

import (
	"context"
	"fmt"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// BusyboxImage is on every node from the start. Its command sleeps, and ends at once on SIGTERM.
const BusyboxImage = registry.Host + "/busybox:v1"

const pauseImage = registry.Host + "/pause:v1"

// NewImage publishes busybox plus the layers under the test's namespace. The node has busybox already, so a pull
// downloads just these layers. Any stall or throttle is lifted when the test ends.
func (n *Node) NewImage(name string, layers ...registry.Layer) *registry.Image {
	image := n.Registry.Add(n.Namespace+"/"+name, oci.ImageConfig{}, append([]registry.Layer{n.Busybox}, layers...)...)
	n.t.Cleanup(image.Lift)
	return image
}

// StalledImage publishes an image whose download stops at 4 of 8 MiB, until its Lift is called.
func (n *Node) StalledImage(name string) *registry.Image {
	image := n.NewImage(name, registry.RandomLayer(8<<20))
	image.StallAfter(4 << 20)
	return image
}

// WaitStalled waits until the registry is holding a request for the image.
func (n *Node) WaitStalled(image *registry.Image) {
	n.t.Helper()
	n.Eventually("the pull of "+image.Ref+" stalls", func() error {
		if !image.Stalled() {
			return fmt.Errorf("no request is held; %d bytes were sent", image.Sent())
		}
		return nil
	})
}

// Pull has containerd pull an image, past the kubelet and crilens.
func (n *Node) Pull(ref string) {
	n.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	_, err := n.CRI.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: ref}})
	n.check(err, "pulling "+ref)
}

// PullSecret creates a Secret with a login for the registry, and returns the option that has a pod use it.
func (n *Node) PullSecret(user, password string) PodOption {
	n.t.Helper()
	secret, err := n.Client.CoreV1().Secrets(n.Namespace).Create(context.Background(), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: n.unique("login")},
		Type:       corev1.SecretTypeDockerConfigJson,
		StringData: map[string]string{
			corev1.DockerConfigJsonKey: fmt.Sprintf(`{"auths": {%q: {"username": %q, "password": %q}}}`, registry.Host, user, password),
		},
	}, metav1.CreateOptions{})
	n.check(err, "creating a pull secret")
	return func(pod *corev1.Pod) {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: secret.Name})
	}
}

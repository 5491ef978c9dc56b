package lab

import (
	"context"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// As PID 1 sleep ignores SIGTERM, and CRI-O would give it minutes to end.
var pauseConfig = oci.ImageConfig{Entrypoint: []string{"/bin/sleep", "2147483647"}, StopSignal: "SIGKILL"}

// ReplacePauseImage removes the sandbox image from the node and publishes one with a further layer in its place, which
// the next RunPodSandbox then pulls.
func (n *Node) ReplacePauseImage(layer registry.Layer) *registry.Image {
	n.t.Helper()
	n.requirePrivate("removing the sandbox image")
	image := n.Registry.Add("pause", pauseConfig, n.Busybox, layer)
	n.t.Cleanup(image.Lift)
	_, err := n.CRI.RemoveImage(context.Background(), &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: pauseImage}})
	n.check(err, "removing the sandbox image")
	return image
}

package pulls

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestWhichImageAPodWithAnImageVolumeWaitsFor(t *testing.T) {
	const app, model = "r.test/app", "r.test/model"
	behindAnother := func(n *node) { n.calling("other", "r.test/other") }
	downloading := func(repositories ...string) func(*node) {
		return func(n *node) {
			for i, repository := range repositories {
				n.begin().resolve(repository, int64(10+i)*mib).receive(0, mib)
			}
		}
	}
	for name, tc := range map[string]struct {
		snapshot, failed, unmounted bool
		policy                      corev1.PullPolicy
		present                     []string
		arrange                     func(*node)
		phase                       evidence.PullPhase
		image                       string
	}{
		"its call hangs": {arrange: func(n *node) {
			n.Pulls = []evidence.PullCall{{Pod: n.Runtime.Pods["web"].Pod, Image: model + ":latest", Since: n.now}}
			downloading(model)(n)
		}, phase: evidence.PullDownloading, image: model + ":latest"},
		"queued":                          {arrange: behindAnother, phase: evidence.PullInQueue, image: model},
		"queued, and only it is missing":  {present: []string{app}, arrange: behindAnother, phase: evidence.PullInQueue, image: model},
		"queued, with the volume's there": {present: []string{model}, arrange: behindAnother, phase: evidence.PullInQueue, image: app},
		"queued, and it could be either":  {present: []string{model}, policy: corev1.PullAlways, arrange: behindAnother, phase: evidence.PullInQueue},
		"queued, and it is never pulled":  {policy: corev1.PullNever, arrange: behindAnother, phase: evidence.PullInQueue, image: app},
		"back-off":                        {failed: true, image: model},
		"back-off of the container's":     {failed: true, present: []string{model}, image: app},
		"back-off, and it is not mounted": {failed: true, unmounted: true, image: app},
		"snapshot of a back-off":          {snapshot: true, failed: true, image: model},
		"snapshot of resolving":           {snapshot: true, arrange: func(n *node) { n.begin() }, phase: evidence.PullResolving, image: model},
		"snapshot of a download":          {snapshot: true, arrange: downloading(model), phase: evidence.PullDownloading, image: model},
		"snapshot of another pod's pull":  {snapshot: true, arrange: downloading(app), phase: evidence.PullInQueue, image: model},
		"snapshot after it was pulled anew": {
			snapshot: true, present: []string{model}, policy: corev1.PullAlways, arrange: downloading(app), phase: evidence.PullDownloading, image: app,
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.images = []*cri.Image{{RepoTags: tc.present}}
			if tc.snapshot {
				n.hidden = step.With(step.Lifecycle)
			}
			pod := n.waiting("web", app)
			if tc.failed {
				pod = n.failed("web", app, time.Second)
			}
			spec := &pod.API.Spec
			spec.Volumes = []corev1.Volume{{Name: "model", VolumeSource: corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: model, PullPolicy: tc.policy}}}}
			if !tc.unmounted {
				spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "model"}}
			}
			if tc.arrange != nil {
				tc.arrange(n)
			}
			if got := n.inspect(pod)[0]; got.Phase != tc.phase || got.Image != tc.image {
				t.Errorf("got %q of %q, want %q of %q", got.Phase, got.Image, tc.phase, tc.image)
			}
		})
	}
}

package diagnose

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

func podWithVolumes(a, b corev1.VolumeSource) evidence.Snapshot {
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		InitContainers: []corev1.Container{{Name: "init"}},
		Containers:     []corev1.Container{{Name: "app", VolumeMounts: []corev1.VolumeMount{{Name: "a"}, {Name: "b"}}}},
		Volumes:        []corev1.Volume{{Name: "a", VolumeSource: a}, {Name: "b", VolumeSource: b}},
	}}
	return evidence.Snapshot{
		Subject: evidence.Subject{API: pod}, Node: &evidence.Node{Now: probedAt}, Volumes: evidence.Volumes{Began: probedAt.Add(-time.Minute)},
	}
}

func TestVolumeOfAnUnknownContainer(t *testing.T) {
	for container, want := range map[string]bool{"app": false, "init": false, "gone": true} {
		items := []corev1.DownwardAPIVolumeFile{{}, {ResourceFieldRef: &corev1.ResourceFieldSelector{ContainerName: container}}}
		s := podWithVolumes(
			corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: items}},
			corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{{}, {DownwardAPI: &corev1.DownwardAPIProjection{Items: items}}}}},
		)
		for _, volume := range []string{"a", "b"} {
			s.Volumes.Unready = []evidence.Volume{{Name: volume, State: evidence.VolumeAbsent}}
			if got, _ := proveVolumeNotReady(s); strings.Contains(got.Summary, "refers to container "+container) != want {
				t.Errorf("for container %s: %s", container, got.Summary)
			}
		}
	}
}

func TestClaimNamedTwice(t *testing.T) {
	claim := func() corev1.VolumeSource {
		return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}
	}
	for name, change := range map[string]func(*evidence.Snapshot){
		"":                       func(*evidence.Snapshot) {},
		"two claims":             func(s *evidence.Snapshot) { s.API.Spec.Volumes[1].PersistentVolumeClaim.ClaimName = "other" },
		"one is not used":        func(s *evidence.Snapshot) { s.API.Spec.Containers[0].VolumeMounts[1].Name = "a" },
		"just begun":             func(s *evidence.Snapshot) { s.Volumes.Began = probedAt },
		"the kubelet is past it": func(s *evidence.Snapshot) { s.Work = nil },
	} {
		s := podWithVolumes(claim(), claim())
		s.Work = []evidence.Goroutine{{Frames: []evidence.Frame{{Function: "k8s.io/kubernetes/pkg/kubelet/volumemanager.(*volumeManager).WaitForAttachAndMount"}}}}
		change(&s)
		if got, ok := proveVolumeNotReady(s); ok != (name == "") {
			t.Errorf("%q: %+v", name, got)
		}
	}
}

package diagnose

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestProgramThatRereadsItsPagesIsShortOfMemory(t *testing.T) {
	for name, c := range map[string]struct {
		resident, faults int64
		want             Code
	}{"it rereads": {24 << 20, 4000, "limit-too-low"}, "a cold start": {24 << 20, 300, "cpu-starved"}, "well within its limit": {4 << 20, 4000, "cpu-starved"}} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{InitContainers: []corev1.Container{{Name: "init"}}}}
		pod.Spec.InitContainers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("25Mi")}
		s := evidence.Snapshot{Subject: evidence.Subject{API: pod, Step: step.InitContainer, Container: "init", ContainerID: "c"}, Node: &evidence.Node{}}
		s.Limits.Memory = &evidence.Limit{Max: 25 << 20, Current: c.resident}
		s.Host.Processes = []evidence.Process{{
			Role: evidence.InContainer, ContainerID: "c", Head: true, Main: true, Threads: []evidence.Thread{{State: 'R'}}, MajorFaults: c.faults,
			CPU: evidence.CPUUse{Over: 6 * time.Second, Ran: time.Second / 2, Waited: 5 * time.Second},
		}}
		if got := Explain(s); got.Code != c.want {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

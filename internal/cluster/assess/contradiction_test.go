package assess

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

func (s *scene) became(kind corev1.PodConditionType, since time.Duration) {
	s.has(corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: ago(since)})
}

func (s *scene) runs(since time.Duration) {
	s.Pod.Status.Phase = corev1.PodRunning
	s.Pod.Status.ContainerStatuses[0].State = corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: ago(since)}}
}

func TestWarningThatTheStatusContradictsIsNotBelieved(t *testing.T) {
	// Each step began 150 s ago, and was warned of 120 s ago.
	const before, after = time.Hour, time.Minute
	readySince := func(since time.Duration) func(*scene) {
		return func(s *scene) { s.runs(since); s.became(corev1.PodReady, since) }
	}
	became := func(kind corev1.PodConditionType, since time.Duration) func(*scene) {
		return func(s *scene) { s.became(kind, since) }
	}
	finished := func(s *scene) { s.Pod.Status.Phase = corev1.PodSucceeded }
	exited := func(since time.Duration) func(*scene) {
		return func(s *scene) {
			s.Pod.Status.ContainerStatuses[0].LastTerminationState.Terminated = &corev1.ContainerStateTerminated{StartedAt: ago(since)}
		}
	}
	for _, c := range []struct {
		step, code, status string
		set                func(*scene)
		believed           bool
	}{
		{"RunPodSandbox", "cni-hung", "is unchanged", func(*scene) {}, true},
		{"RunPodSandbox", "cni-hung", "became Ready", readySince(after), false},
		{"RunPodSandbox", "cni-hung", "was Ready all along", readySince(before), false},
		{"RunPodSandbox", "cni-hung", "has finished", finished, false},
		{"RunPodSandbox", "cni-hung", "has a new sandbox", became(corev1.PodReadyToStartContainers, after), false},
		{"RunPodSandbox", "cni-hung", "has its old sandbox", became(corev1.PodReadyToStartContainers, before), true},
		{"VolumeSetup", "csi-hung", "has a new sandbox", became(corev1.PodReadyToStartContainers, after), false},
		{"InitContainer", "init-running", "is unchanged", func(*scene) {}, true},
		{"InitContainer", "init-running", "is initialized", became(corev1.PodInitialized, after), false},
		{"PullImage for container app", "pull-stalled", "has a new sandbox", became(corev1.PodReadyToStartContainers, after), true},
		{"PullImage for container app", "pull-stalled", "runs that container", func(s *scene) { s.runs(after) }, false},
		{"PullImage for container app", "pull-stalled", "has run that container since", exited(after), false},
		{"PullImage for container app", "pull-stalled", "has only its earlier run", exited(before), true},
		{"PullImage for container app", "pull-stalled", "still has the run that was killed", readySince(before), true},
		{"PostStartHook", "hook-hung", "is unchanged", func(*scene) {}, true},
		{"PostStartHook", "hook-hung", "runs, and is not Ready", func(s *scene) { s.runs(150 * time.Second) }, false},
		{"KubeletWait", "kubelet-stalled", "was Ready all along", readySince(before), false},
		{"KubeletWait", "status-mismatch", "was Ready all along", readySince(before), true},
		{"KubeletWait", "status-mismatch", "became Ready", readySince(after), false},
		{"KubeletWait", "kubelet-stalled", "has finished, and is deleted", func(s *scene) { finished(s); s.deleted(time.Hour, 0) }, true},
		{"ExecSync for container app", "shim-unresponsive", "was Ready all along", readySince(before), true},
		{"ExecSync for container app", "shim-unresponsive", "has finished", finished, false},
		{"PreStopHook", "hook-hung", "is Ready, and deleted", func(s *scene) { readySince(before)(s); s.deleted(time.Hour, 0) }, true},
		{"StopContainer for container app", "process-unkillable", "has finished", finished, false},
		{"StopPodSandbox", "cni-hung", "has finished", finished, true},
	} {
		name, container, _ := strings.Cut(c.step, " for container ")
		fields := kube.Warning{Step: name, Container: container, BudgetSeconds: 30, Code: c.code, Summary: "it hangs"}
		for where, warn := range map[string]func(*scene){
			"condition": func(s *scene) { s.stuck(fields, 2*time.Minute) },
			"event":     func(s *scene) { s.warns(fields, 2*time.Minute) },
		} {
			s := newScene()
			warn(s)
			c.set(s)
			// Without the condition, only a pod that is starting or stopping is looked into.
			want := c.believed && (where == "condition" || s.DeletionTimestamp != nil || s.Pod.Status.Phase == corev1.PodPending)
			got := s.answer()
			if believed := got.Cause != nil && got.Cause.Summary == "it hangs"; believed != want {
				t.Errorf("the %s says %s in %s, and the pod %s: got %+v", where, c.code, c.step, c.status, got.Cause)
			}
			if !want && (!TrueSince(s.Pod, corev1.PodReady).IsZero() || evidence.Finished(s.Pod)) && !(s.answer().Cause == nil && s.answer().Doing == "") {
				t.Errorf("the %s says %s in %s, and the pod %s: it is still listed", where, c.code, c.step, c.status)
			}
		}
	}
}

func TestCauseGoesWhenTheNodeWithdrawsIt(t *testing.T) {
	deep := kube.Warning{PodUID: "u", Step: "KubeletWait", BudgetSeconds: 60, Code: "kubelet-stalled", Summary: "the kubelet has stopped", Evidence: []string{"it is stopped"}}
	withdrawn := kube.Warning{Step: "KubeletWait", BudgetSeconds: 60, Code: "unknown", Summary: "no cause is proven"}
	for name, set := range map[string]func(*scene){
		"in the condition": func(s *scene) { s.stuck(withdrawn, 2*time.Minute) },
		"in a newer event": func(s *scene) { s.warns(withdrawn, 90*time.Second) },
	} {
		s := newScene()
		s.warns(deep, 2*time.Minute)
		set(s)
		got := s.answer()
		AddEvidence(&got, s.Events["u"][:1])
		if got.Cause.Code != unknown || got.Step != "KubeletWait" || len(got.Cause.Evidence) > 0 {
			t.Errorf("withdrawn %s, the cause is %+v", name, got.Cause)
		}
	}

	s := newScene()
	s.warns(deep, 3*time.Minute)
	s.stuck(cniWarning, 2*time.Minute)
	s.became(corev1.PodReadyToStartContainers, time.Minute)
	if got := s.answer(); got.Step != "" {
		t.Errorf("an older event takes the place of a condition that is contradicted: %+v", got.Cause)
	}
}

func TestStalledNodeThatHasRecoveredIsNotBelieved(t *testing.T) {
	for name, c := range map[string]struct {
		ready, podStarted time.Duration
		podWarned, want   bool
	}{
		"nothing has happened since":       {time.Hour, time.Hour, false, true},
		"a pod has started":                {time.Hour, time.Second, false, false},
		"the node has become Ready":        {time.Second, time.Hour, false, false},
		"a pod has started, another hangs": {time.Hour, time.Second, true, true},
	} {
		s := newScene()
		s.LastStart = map[string]time.Time{"n1": ago(c.podStarted).Time}
		s.Nodes["n1"] = Node{
			ready:   corev1.NodeCondition{Status: corev1.ConditionTrue, LastTransitionTime: ago(c.ready)},
			stalled: corev1.NodeCondition{Status: corev1.ConditionTrue, Reason: "CNIHung", Message: "it hangs", LastHeartbeatTime: ago(time.Minute)},
		}
		if c.podWarned {
			s.stuck(cniWarning, time.Minute)
		}
		got := s.Objects.Status([]view.ClusterPod{s.answer()}, nil, true).NodeCauses
		if stalled := len(got) == 1 && strings.Contains(got[0].Summary, "it hangs"); stalled != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

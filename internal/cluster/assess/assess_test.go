package assess

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/view"
)

var now = time.Date(2026, 5, 1, 12, 0, 0, 0, time.UTC)

func ago(d time.Duration) metav1.Time { return metav1.NewTime(now.Add(-d)) }

var cniWarning = kube.Warning{Step: "RunPodSandbox", BudgetSeconds: 30, Code: "cni-hung", Summary: "CNI plugin portmap (ADD) is waiting for a file lock"}

// A scene is a pod that has been ContainerCreating for five minutes, on a ready node without crilens.
type scene struct {
	*corev1.Pod
	Objects
}

func newScene() *scene {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "u", CreationTimestamp: ago(5 * time.Minute)}}
	pod.Spec = corev1.PodSpec{NodeName: "n1", Containers: []corev1.Container{{Name: "app", Image: "web:v1"}}, RestartPolicy: corev1.RestartPolicyAlways}
	pod.Status = corev1.PodStatus{Phase: corev1.PodPending, StartTime: &pod.CreationTimestamp}
	s := &scene{pod, Objects{Now: now, Events: map[types.UID][]*corev1.Event{}, Nodes: map[string]Node{"n1": {}}}}
	s.waits("ContainerCreating")
	return s
}

func (s *scene) waits(reason string) {
	s.Pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "app", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason}}}}
}

func (s *scene) has(c corev1.PodCondition) {
	s.Pod.Status.Conditions = append(s.Pod.Status.Conditions, c)
}

func (s *scene) condition(message string, since time.Duration) {
	s.has(corev1.PodCondition{Type: kube.PodStuck, Status: corev1.ConditionTrue, Reason: "CNIHung", Message: message, LastTransitionTime: ago(since)})
}

// warns adds the event of a step that passed its budget that long ago.
func (s *scene) warns(w kube.Warning, age time.Duration) *corev1.Event {
	s.event(kube.Component, "StepOverBudget", "the words for "+w.Summary, age)
	e := s.Events["u"][len(s.Events["u"])-1]
	if w.Since.IsZero() {
		w.Since = ago(age + time.Duration(w.BudgetSeconds)*time.Second).Time
	}
	e.Annotations = w.Annotations(corev1.EventTypeWarning)
	return e
}

// stuck adds that event and the condition.
func (s *scene) stuck(w kube.Warning, since time.Duration) {
	w.SetsPodStuck = true
	s.condition(s.warns(w, since).Message, since)
}

func (s *scene) event(source, reason, message string, age time.Duration) {
	s.Events["u"] = append(s.Events["u"], &corev1.Event{
		Source: corev1.EventSource{Component: source}, Type: corev1.EventTypeWarning, Reason: reason, Message: message, LastTimestamp: ago(age),
	})
}

func (s *scene) silent(since time.Duration) {
	s.Nodes["n1"] = Node{ready: corev1.NodeCondition{Status: corev1.ConditionUnknown, LastTransitionTime: ago(since)}}
}

func (s *scene) deleted(since time.Duration, grace int64) {
	s.DeletionTimestamp, s.DeletionGracePeriodSeconds = new(ago(since-time.Duration(grace)*time.Second)), &grace
}

func (s *scene) answer() view.ClusterPod { return s.Objects.Pod(s.Pod) }

func TestWhichCauseAPodGets(t *testing.T) {
	heartbeat := func(age time.Duration) func(*scene) {
		return func(s *scene) { s.Nodes["n1"] = Node{stalled: corev1.NodeCondition{LastHeartbeatTime: ago(age)}} }
	}
	hookFailed := func(container string, age time.Duration, exitCode int32) func(*scene) {
		return func(s *scene) {
			s.waits("CrashLoopBackOff")
			s.Pod.Status.ContainerStatuses[0].LastTerminationState.Terminated = &corev1.ContainerStateTerminated{StartedAt: ago(time.Minute), ExitCode: exitCode}
			s.event("kubelet", "FailedPostStartHook", "PostStartHook failed", age)
			s.Events["u"][0].InvolvedObject.FieldPath = "spec.containers{" + container + "}"
		}
	}
	for name, c := range map[string]struct {
		set        func(*scene)
		code, says string
		stuck      bool
	}{
		"no crilens":              {func(*scene) {}, "unknown", "only ContainerCreating", true},
		"young":                   {func(s *scene) { s.CreationTimestamp = ago(time.Second) }, "", "", false},
		"crilens is content":      {heartbeat(time.Minute), "", "", false},
		"crilens has long gone":   {heartbeat(time.Hour), "unknown", "", true},
		"the kubelet warns":       {func(s *scene) { s.event("kubelet", "FailedSync", "x", time.Minute) }, "unknown", "warns of FailedSync", true},
		"condition":               {func(s *scene) { s.stuck(cniWarning, time.Minute) }, "cni-hung", "portmap (ADD)", true},
		"condition alone":         {func(s *scene) { s.condition("it \x1b[2Jhangs", time.Minute) }, "cni-hung", "it ?[2Jhangs", true},
		"event alone":             {func(s *scene) { s.warns(cniWarning, time.Minute) }, "cni-hung", "", true},
		"event of another source": {func(s *scene) { s.warns(cniWarning, time.Minute).Source.Component = "other" }, "unknown", "", true},
		"event that is too old":   {func(s *scene) { s.warns(cniWarning, time.Hour) }, "unknown", "", true},
		"event without fields":    {func(s *scene) { s.warns(cniWarning, time.Minute).Annotations = nil }, "unknown", "", true},
		"event of a newer version": {func(s *scene) {
			s.warns(cniWarning, time.Minute).Annotations["crilens/warning"] = `{"version":2,"code":"cni-hung"}`
		}, "unknown", "", true},
		"condition withdrawn": {func(s *scene) { s.stuck(cniWarning, time.Minute); s.Pod.Status.Conditions = nil }, "unknown", "", true},
		"condition as a readiness gate": {func(s *scene) {
			s.stuck(cniWarning, time.Minute)
			s.Pod.Status.Conditions, s.Spec.ReadinessGates = nil, []corev1.PodReadinessGate{{ConditionType: kube.PodStuck}}
		}, "cni-hung", "", true},
		"condition alone, on a Ready pod":  {func(s *scene) { s.condition("it hangs", time.Minute); s.became(corev1.PodReady, time.Hour) }, "cni-hung", "", true},
		"condition alone, and Ready since": {func(s *scene) { s.condition("it hangs", time.Hour); s.became(corev1.PodReady, time.Minute) }, "", "", false},
		"a warning that holds nothing up": {func(s *scene) {
			s.CreationTimestamp = ago(3 * time.Second)
			s.event("kubelet", "MissingClusterDNS", "x", time.Second)
		}, "", "", false},
		"hook of the last run":             {hookFailed("app", time.Minute, 137), "hook-failed", "", false},
		"hook of an earlier run":           {hookFailed("app", 2*time.Minute, 137), "crash-loop", "", false},
		"hook of another container":        {hookFailed("other", time.Minute, 137), "crash-loop", "", false},
		"hook of a container that crashed": {hookFailed("app", time.Minute, 3), "crash-loop", "", false},
		"event of a step that ended": {func(s *scene) {
			s.warns(cniWarning, time.Minute)
			s.event(kube.Component, "StepFinished", "", time.Minute)
		}, "unknown", "", true},
		"silent after the warning":  {func(s *scene) { s.stuck(cniWarning, 2*time.Minute); s.silent(time.Minute) }, "kubelet-disconnected", "n1 is unreachable", true},
		"silent before the warning": {func(s *scene) { s.stuck(cniWarning, time.Minute); s.silent(2 * time.Minute) }, "cni-hung", "", true},
		"no such node":              {func(s *scene) { delete(s.Nodes, "n1") }, "unknown", "no node n1", true},
		"nodes may not be read":     {func(s *scene) { s.Nodes = nil }, "unknown", "only ContainerCreating", true},
		"pull":                      {func(s *scene) { s.waits("ImagePullBackOff") }, "pull-failed", "web:v1", false},
		"crash":                     {func(s *scene) { s.waits("CrashLoopBackOff") }, "crash-loop", "", false},
		"hook":                      {func(s *scene) { s.waits("PostStartHookError") }, "hook-failed", "", false},
		"init container that succeeded at last": {func(s *scene) {
			s.Spec.InitContainers = []corev1.Container{{Name: "init"}}
			s.Pod.Status.InitContainerStatuses = []corev1.ContainerStatus{{Name: "init", RestartCount: 2}}
			s.Pod.Status.InitContainerStatuses[0].State.Terminated = &corev1.ContainerStateTerminated{}
		}, "unknown", "", true},
		"in its grace period":      {func(s *scene) { s.deleted(4*time.Minute, 300) }, "", "", false},
		"past its grace":           {func(s *scene) { s.deleted(4*time.Minute, 30) }, "unknown", "Terminating", true},
		"forced, with a finalizer": {func(s *scene) { s.deleted(4*time.Minute, 0); s.Finalizers = []string{"a/b"} }, "unknown", "", true},
		"ended, with a finalizer": {func(s *scene) {
			s.deleted(4*time.Minute, 0)
			s.Finalizers, s.Pod.Status.Phase = []string{"a/b"}, corev1.PodSucceeded
		}, "finalizer", "a/b", true},
		"no scheduler": {func(s *scene) { s.Spec.NodeName, s.Spec.SchedulerName = "", "mine" }, "unscheduled", "scheduler mine has said nothing", true},
	} {
		s := newScene()
		c.set(s)
		got, cause := s.answer(), view.Cause{}
		if got.Cause != nil {
			cause = *got.Cause
		}
		if string(cause.Code) != c.code || !strings.Contains(cause.Summary, c.says) || got.OverBudget != c.stuck {
			t.Errorf("%s: got %+v, stuck: %t", name, cause, got.OverBudget)
		}
	}
}

func TestSchedulerAdviceSkipsNodesThatAreRuledOutOnPurpose(t *testing.T) {
	s := newScene()
	s.Spec.NodeName = ""
	s.has(corev1.PodCondition{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "0/3 nodes are available: " +
		"1 node(s) had untolerated taint {node-role.kubernetes.io/control-plane: }, 2 Insufficient memory. preemption: 0/3 nodes are available."})
	if c := s.answer().Cause; !strings.HasSuffix(c.Summary, "2 Insufficient memory") || !strings.HasPrefix(c.Advice, "lower the pod's requests") {
		t.Errorf("%+v", c)
	}
}

func TestFieldsOfAWarningAreReadAsUntrustedText(t *testing.T) {
	fields := kube.Warning{
		Step: "StartContainer", Container: "app", Since: ago(65 * time.Second).Time, StartUnknown: true, Attempts: 2, BudgetSeconds: 10, Code: "hook-hung",
		Summary: "the hook (sleep) hangs", Evidence: []string{"a (1)", "b\x1b"}, Advice: "look (on the node): ps -p 1", Command: "ps -p 1",
	}
	s := newScene()
	s.warns(fields, 0)
	want := "StartContainer app 1m5s true 2 10 {hook-hung the hook (sleep) hangs look (on the node): ps -p 1 ps -p 1 [{a (1) 0 } {b? 0 }] [] [] false false }"
	if p := s.answer(); fmt.Sprintf("%v %v %v %v %v %v %v", p.Step, p.Container, now.Sub(p.Since), p.StartUnknown, p.Attempts, p.BudgetSeconds, *p.Cause) != want {
		t.Errorf("%+v, %+v", p, p.Cause)
	}
	for _, fields.Command = range []string{"umount /var/" + strings.Repeat("a", 4096), "ps\rreboot"} {
		fields.Advice = "look" + fields.Command
		if s.warns(fields, 0); s.answer().Cause.Advice != "look" || s.answer().Cause.Command != "" {
			t.Errorf("a command that was altered is offered: %+v", s.answer().Cause)
		}
	}
}

func TestAgeOfARepeatedWarning(t *testing.T) {
	s, repeated := newScene(), cniWarning
	repeated.Since = ago(30*time.Minute + 30*time.Second).Time
	s.condition(s.warns(repeated, 5*time.Minute).Message, 30*time.Minute)
	if got := s.answer(); now.Sub(got.Since) != 30*time.Minute+30*time.Second || got.StartUnknown {
		t.Errorf("with the event: %+v", got)
	}
	s.Events = nil // and with them the budget
	if got := s.answer(); now.Sub(got.Since) != 30*time.Minute || !got.StartUnknown {
		t.Errorf("without the event: %+v", got)
	}
}

func TestGroupsIgnoreMeasurementsAndKeepCulpritsApart(t *testing.T) {
	var pods []view.ClusterPod
	for _, summary := range []string{
		"image a:v1 has stood at 12.0 MiB of 24.0 MiB for 36s",
		"image a:v1 has stood at 512.0 KiB of 24.0 MiB for 1m2s" + deletionClause,
		"image a:v2 has stood at 12.0 MiB of 24.0 MiB for 36s",
		"container app keeps exiting (exit code 1, 3 restarts)",
		"container app keeps exiting (exit code 1, 40 restarts)",
		"container app keeps exiting (exit code 137, 3 restarts)",
	} {
		var pod view.ClusterPod
		pod.Cause = &view.Cause{Summary: summary}
		pods = append(pods, pod)
	}
	var sizes []int
	for _, g := range group(pods) {
		sizes = append(sizes, len(g.Pods))
	}
	if !slices.Equal(sizes, []int{2, 1, 2, 1}) {
		t.Errorf("the groups have %v pods", sizes)
	}
}

func TestWorkloadsAreFoundFromPodsAlone(t *testing.T) {
	for _, c := range []struct {
		target, kind, name string
		has                bool
	}{
		{"deploy/web", "ReplicaSet", "web-5d9c7b6f4", true},
		{"Deployments.v1.apps/web", "ReplicaSet", "web-5d9c7b6f4", true},
		{"rs/web-5d9c7b6f4", "ReplicaSet", "web-5d9c7b6f4", true},
		{"deploy/web", "ReplicaSet", "web-api-5d9c7b6f4", false},
		{"deploy/web", "StatefulSet", "web", false},
		{"sts/web", "StatefulSet", "web", true},
		{"cj/backup", "Job", "backup-29412345", true},
		{"cj/backup", "Job", "backup-db-29412345", false},
		{"cloneset/web", "CloneSet", "web", true},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Labels:          map[string]string{"pod-template-hash": "5d9c7b6f4"},
			OwnerReferences: []metav1.OwnerReference{{Kind: c.kind, Name: c.name, Controller: new(true)}},
		}}
		if ParseTarget(c.target).Has(pod) != c.has {
			t.Errorf("%+v", c)
		}
	}
}

func TestSchedulerIsFollowedToTheNodesThatGotFurthest(t *testing.T) {
	s := newScene()
	s.Spec.NodeName, s.Spec.NodeSelector = "", map[string]string{"disk": "ssd"}
	s.has(corev1.PodCondition{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "0/2 nodes are available: " +
		"1 node(s) didn't match Pod's node affinity/selector, 1 node(s) were unschedulable. preemption: 0/2 nodes are available."})
	if c := s.answer().Cause; !strings.HasSuffix(c.Summary, "the pod needs disk=ssd") || !strings.HasPrefix(c.Advice, "label a node") {
		t.Errorf("%+v", c)
	}
	s.Nodes["n2"] = Node{Cordoned: true, labels: s.Spec.NodeSelector}
	if c := s.answer().Cause; !strings.HasPrefix(c.Advice, "node n2 has those labels, and is cordoned") {
		t.Errorf("%+v", c)
	}
}

func TestSilentSchedulerIsToldFromAnAbsentOne(t *testing.T) {
	for renewed, want := range map[time.Duration]string{time.Second: "although it runs: instance cp-1_a renews its lease", time.Minute: "has said nothing of the pod"} {
		s := newScene()
		s.Spec.NodeName, s.Leases = "", func() []*coordinationv1.Lease {
			return []*coordinationv1.Lease{{ObjectMeta: metav1.ObjectMeta{Name: "kube-scheduler"}, Spec: coordinationv1.LeaseSpec{
				HolderIdentity: new("cp-1_a"), LeaseDurationSeconds: new(int32(15)), RenewTime: new(metav1.NewMicroTime(now.Add(-renewed))),
			}}}
		}
		if c := s.answer().Cause; !strings.HasSuffix(c.Summary, want) {
			t.Errorf("%+v", c)
		}
	}
}

func TestCauseStaysBetweenRestarts(t *testing.T) {
	for name, c := range map[string]struct {
		last            corev1.ContainerStateTerminated
		lasted, running time.Duration
		want            view.Code
	}{
		"killed for memory":         {corev1.ContainerStateTerminated{ExitCode: 137, Reason: "OOMKilled"}, 25 * time.Second, 3 * time.Second, "crash-loop"},
		"has outlived its last run": {corev1.ContainerStateTerminated{ExitCode: 1}, 6 * time.Second, time.Minute, ""},
		"the node was rebooted":     {corev1.ContainerStateTerminated{ExitCode: 255, Reason: "Unknown"}, time.Hour, time.Second, ""},
		"killed as its tries end":   {corev1.ContainerStateTerminated{ExitCode: 143}, 25 * time.Second, time.Second, "liveness-failed"},
		"killed before any try":     {corev1.ContainerStateTerminated{ExitCode: 143}, 5 * time.Second, time.Second, "crash-loop"},
		"exits by itself then":      {corev1.ContainerStateTerminated{ExitCode: 1}, 25 * time.Second, time.Second, "crash-loop"},
	} {
		s := newScene()
		s.Spec.Containers[0].LivenessProbe = &corev1.Probe{PeriodSeconds: 10, FailureThreshold: 3, TimeoutSeconds: 1}
		c.last.StartedAt, c.last.FinishedAt = ago(c.running+c.lasted), ago(c.running)
		s.Pod.Status.Phase, s.Pod.Status.ContainerStatuses[0] = corev1.PodRunning, corev1.ContainerStatus{
			Name: "app", Ready: true, RestartCount: 2, LastTerminationState: corev1.ContainerState{Terminated: &c.last},
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: ago(c.running)}},
		}
		s.has(corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue})
		if got := cmp.Or(s.answer().Cause, &view.Cause{}); got.Code != c.want {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

func TestOneErrorOfTheNetworkIsOneEntry(t *testing.T) {
	var pods []view.ClusterPod
	for i := range 6 {
		s := newScene()
		for attempt := range i + 1 {
			s.event("kubelet", "FailedCreatePodSandBox", fmt.Sprintf(`Failed to create pod sandbox: rpc error: code = Unknown desc = failed to setup network `+
				`for sandbox "ab%010x%052d": plugin type="bridge" failed (add): operation not supported`, 10*i+attempt, 0), time.Second)
		}
		pods = append(pods, s.answer())
	}
	if groups := group(pods); len(groups) != 1 || !strings.Contains(groups[0].Summary, "operation not supported") {
		t.Errorf("%+v", groups)
	}
}

func TestFailedTryOfAJobThatHasSucceededIsNotListed(t *testing.T) {
	s := newScene()
	s.OwnerReferences = []metav1.OwnerReference{{Kind: "Job", Name: "migrate", Controller: new(true)}}
	s.Pod.Status.Phase, s.Spec.RestartPolicy = corev1.PodFailed, corev1.RestartPolicyNever
	s.Pod.Status.ContainerStatuses[0].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1}}
	before := s.Listed(s.Pod, s.answer())
	s.Recovered = map[view.Owner]time.Time{view.OwnerOf(s.Pod): now}
	if after := s.Listed(s.Pod, s.answer()); !before || after {
		t.Errorf("listed before the success: %t, and after: %t", before, after)
	}
}

func TestReplacedPodIsListedForAnHour(t *testing.T) {
	s := newScene()
	s.OwnerReferences = []metav1.OwnerReference{{Kind: "Job", Name: "backup-29412345", Controller: new(true)}}
	s.Pod.Status.Phase, s.Pod.Status.Reason = corev1.PodFailed, "Evicted"
	replaced := map[view.Owner]time.Time{{Kind: "CronJob", Namespace: "shop", Name: "backup"}: now}
	for _, c := range []struct {
		age    time.Duration
		newest map[view.Owner]time.Time
		listed bool
	}{{time.Minute, replaced, true}, {2 * time.Hour, replaced, false}, {2 * time.Hour, nil, true}} {
		s.CreationTimestamp, s.Newest = ago(c.age), c.newest
		if answer := s.answer(); answer.Cause.Code != "evicted" || s.Listed(s.Pod, answer) != c.listed {
			t.Errorf("%+v: %+v", c, answer)
		}
	}
}

func TestAdviceForAnEvictedPodFitsWhoEndedIt(t *testing.T) {
	for _, c := range []struct{ status, condition, advice string }{
		{"Evicted", corev1.PodReasonTerminationByKubelet, "raise that request or limit"},
		{"Preempting", corev1.PodReasonTerminationByKubelet, "PriorityClass"},
		{"", corev1.PodReasonPreemptionByScheduler, "PriorityClass"},
		{"", "DeletionByTaintManager", "the pod did nothing wrong"},
		{"Terminated", corev1.PodReasonTerminationByKubelet, "the pod did nothing wrong"},
	} {
		s := newScene()
		s.Pod.Status.Phase, s.Pod.Status.Reason = corev1.PodFailed, c.status
		s.has(corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: c.condition})
		if got := s.answer().Cause; got == nil || got.Code != "evicted" || !strings.Contains(got.Advice, c.advice) {
			t.Errorf("%v: %+v", c, got)
		}
	}
}

func TestPartitionHoldsARolloutOnPurpose(t *testing.T) {
	set := &appsv1.StatefulSet{Status: appsv1.StatefulSetStatus{Replicas: 3, ReadyReplicas: 2}}
	set.Spec.Replicas, set.Spec.UpdateStrategy.RollingUpdate = new(int32(3)), &appsv1.RollingUpdateStatefulSetStrategy{Partition: new(int32(3))}
	if w := WorkloadOf(set); strings.Contains(w.State, "delete") || w.Reached || w.LacksPods {
		t.Errorf("with a pod that is not Ready: %+v", w)
	}
	if set.Status.ReadyReplicas = 3; !WorkloadOf(set).Reached {
		t.Errorf("with all pods Ready: %+v", WorkloadOf(set))
	}
}

func TestProgressIsShownUntilThePodMovesOn(t *testing.T) {
	pull := kube.Warning{Step: "PullImage", Since: ago(20 * time.Second).Time, Summary: "downloading", Progress: &view.Progress{Done: 5, Total: 9}}
	for name, c := range map[string]struct {
		then  func(*scene)
		shown bool
	}{
		"nothing has happened": {func(*scene) {}, true},
		"the image is there": {func(s *scene) {
			s.event("kubelet", "Pulled", "", 0)
			s.Events["u"][1].Type = corev1.EventTypeNormal
		}, false},
		"crilens has fallen silent": {func(s *scene) { s.Now = now.Add(5 * time.Minute) }, false},
	} {
		s := newScene()
		e := s.warns(pull, 2*time.Second)
		e.Type, e.Reason, e.Annotations = corev1.EventTypeNormal, "StepProgress", pull.Annotations(corev1.EventTypeNormal)
		c.then(s)
		if got := s.answer(); (got.Step == "PullImage" && got.Doing == "downloading" && got.Progress.Done == 5 && got.Cause == nil) != c.shown {
			t.Errorf("%s: %+v", name, got.Pod)
		}
	}
}

func TestRolloutEndsWhenKubectlSaysSo(t *testing.T) {
	for status, reached := range map[[4]int32]bool{{2, 2, 2, 2}: true, {2, 2, 2, 1}: false, {3, 2, 3, 3}: false, {2, 1, 2, 2}: false} {
		d := &appsv1.Deployment{Status: appsv1.DeploymentStatus{Replicas: status[0], UpdatedReplicas: status[1], ReadyReplicas: status[2], AvailableReplicas: status[3]}}
		if d.Spec.Replicas = new(int32(2)); WorkloadOf(d).Reached != reached {
			t.Errorf("with %v pods made, updated, Ready and available: %+v", status, WorkloadOf(d))
		}
	}
}

func TestDrainIsToldEachFlagThatItNeeds(t *testing.T) {
	var flags DrainFlags
	add := func(name, controller string, emptyDir bool, change func(*corev1.Pod)) {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}}
		if controller != "" {
			pod.OwnerReferences = []metav1.OwnerReference{{Kind: controller, Name: name, Controller: new(true)}}
		}
		if emptyDir {
			pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
		}
		change(pod)
		flags.Add(pod)
	}
	runs := func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodRunning }
	add("web", "ReplicaSet", false, runs)
	add("done", "", true, func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodSucceeded })
	add("static", "Node", true, func(pod *corev1.Pod) { pod.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "hash"} })
	if notes := flags.Notes(); notes != nil {
		t.Errorf("no flag is needed, but got %q", notes)
	}
	add("agent", "DaemonSet", true, runs)
	add("cache", "StatefulSet", true, runs)
	add("bare", "", true, runs)
	if got := strings.Join(flags.Notes(), "\n"); got != `kubectl drain needs --ignore-daemonsets, to leave the pods of DaemonSets: shop/agent
kubectl drain needs --delete-emptydir-data, and the data in each emptyDir is then lost: shop/cache, shop/bare
kubectl drain needs --force, and each pod with no controller is then lost: shop/bare` {
		t.Errorf("got\n%s", got)
	}
}

package diagnose

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/step"
)

// inWait is inCall with no call in flight, and with a pod that the API and the runtime both have as running.
func inWait(name step.Name, changes ...func(*Snapshot)) Snapshot {
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	s := inCall(name)
	s.Call, s.Container, s.ContainerID, s.Node.Runtime.Listed = time.Time{}, "", "", probedAt
	s.API = &corev1.Pod{
		Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "app"}, {Name: "side"}}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, ContainerStatuses: []corev1.ContainerStatus{
			{Name: "app", State: running}, {Name: "side", State: running},
		}},
	}
	for _, change := range changes {
		change(&s)
	}
	return s
}

func TestExplain(t *testing.T) {
	const long = time.Minute
	var (
		about    = func(container string) func(*Snapshot) { return func(s *Snapshot) { s.Container = container } }
		deleted  = func(s *Snapshot) { s.Deleting = true }
		calling  = func(s *Snapshot) { s.Call = s.Since }
		brief    = func(s *Snapshot) { s.Since = probedAt.Add(-time.Second) }
		apiAway  = func(s *Snapshot) { s.Node.APIStale = true }
		snapshot = func(s *Snapshot) { s.Node.Proxied = false }
		nothing  = func(s *Snapshot) { s.Node.Runtime.Pods = nil }
		failed   = func(text string) func(*Snapshot) { return func(s *Snapshot) { s.LastError = text } }
		waits    = func(reason string) func(*Snapshot) {
			return func(s *Snapshot) {
				s.Container = "app"
				s.API.Status.ContainerStatuses[0].State = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: "s3cret"}}
			}
		}
		httpHook = func(s *Snapshot) {
			s.API.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/s3cret"}}}
			s.Container, s.Node.Runtime.Pods["u"].Containers[1].State = "app", Created
		}
		withInit = func(s *Snapshot) { s.API.Spec.InitContainers = []corev1.Container{{Name: "setup"}} }
		dead     = func(policy corev1.RestartPolicy) func(*Snapshot) {
			return func(s *Snapshot) {
				s.API.Spec.RestartPolicy, s.API.Status = policy, corev1.PodStatus{Phase: corev1.PodPending}
				s.Node.Runtime.Pods["u"] = &RuntimePod{Sandboxes: []Sandbox{{ID: "s"}}, Containers: []Container{{Name: "app", State: Created}}}
			}
		}
		held = func(s *Snapshot) {
			s.Deleting, s.API.Finalizers, s.API.DeletionGracePeriodSeconds = true, []string{"example.com/backup"}, new(int64)
		}
		noNetwork = func(s *Snapshot) { s.Node.Runtime.NetworkNotReady = "cni plugin not initialized" }
		database  = func(s *Snapshot) {
			s.Node.Host.Runtime = Process{PID: 1001, Name: "containerd", Threads: asleepIn("percpu_rwsem_wait vfs_write", long)}
			s.Node.Host.Runtime.Threads[0].File = "/data/io.containerd.metadata.v1.bolt/meta.db"
		}
		mounted = func(s *Snapshot) { s.Volumes.Unreleased = []Volume{{Name: "data", State: VolumeMounted}} }
		scanned = func(s *Snapshot) {
			s.Host.Blocked = []BlockedThread{{Role: AsRuntime, Thread: asleepIn("fanotify_handle_event", long)[0]}}
		}
		nested = func(s *Snapshot) {
			s.Container, s.API.Spec.Containers[0].VolumeMounts = "app", []corev1.VolumeMount{
				{Name: "inner", MountPath: "/data/in/"}, {Name: "outer", MountPath: "/data"}, {Name: "alike", MountPath: "/data/in/nf"},
			}
			s.Host.Processes = []Process{inApp(asleepIn("nfs4_proc_getattr", long))}
			s.Host.Processes[0].Threads[0].Mount.Inside = "/data/in/nfs"
		}
	)
	for name, c := range map[string]struct {
		seen Snapshot
		code Code
		says string // in the summary or the evidence
	}{
		"hook before a container":   {inWait(step.PostStartHook, httpHook), HookHung, "it holds up container side and would hold up the pod's deletion"},
		"hook of a deleted pod":     {inWait(step.PostStartHook, httpHook, deleted), HookHung, "has not returned; this holds up the pod's deletion"},
		"preStop hook":              {inWait(step.PreStopHook, about("app"), deleted), HookHung, "the preStop hook of container app"},
		"hook on a mount":           {inWait(step.PostStartHook, nested), MountBlocked, "blocked on volume inner,"},
		"init container runs":       {inWait(step.InitContainer, about("app")), InitRunning, "init container app has not exited"},
		"init container has exited": {inWait(step.InitContainer, about("app"), nothing), Unknown, ""},

		"dead sandbox":                       {inWait(step.KubeletWait, dead(corev1.RestartPolicyNever), failed("open /run/x: denied")), SandboxNotRetried, "open <path>: denied"},
		"sandbox has only just died":         {inWait(step.KubeletWait, dead(corev1.RestartPolicyNever), brief), Unknown, ""},
		"a retry that a snapshot cannot see": {inWait(step.KubeletWait, dead(corev1.RestartPolicyAlways), snapshot), Unknown, "without the proxy"},

		"still in Init":     {inWait(step.KubeletWait, withInit), StatusMismatch, "containers app, side are running; init container setup is gone"},
		"init has vanished": {inWait(step.KubeletWait, withInit, func(s *Snapshot) { s.Vanished = []string{"setup"} }), StatusMismatch, "without the kubelet removing it"},
		"missed exit":       {inWait(step.KubeletWait, func(s *Snapshot) { s.Node.Runtime.Pods["u"].Containers[1].State = Exited }), StatusMismatch, "the runtime says that it is exited"},
		"status lags":       {inWait(step.KubeletWait, nothing, brief), Unknown, ""},
		"API is away":       {inWait(step.KubeletWait, withInit, apiAway), Unknown, ""},

		"finalizer":                 {inWait(step.KubeletWait, held, nothing), Finalizer, "finalizer example.com/backup"},
		"finalizer on a live pod":   {inWait(step.KubeletWait, held), Unknown, ""},
		"finalizer behind a volume": {inWait(step.KubeletWait, held, nothing, mounted), VolumeNotReleased, "volume data is still mounted"},
		"umount hangs": {inWait(step.VolumeTeardown, deleted, mounted,
			withProcesses(Process{PID: 1011, Name: "umount", Role: AsMounter, Head: true, Started: probedAt.Add(-long)})), VolumeNotReleased, "umount (1011) has run for 1m"},

		"no network":          {inWait(step.KubeletWait, noNetwork, nothing), NetworkNotReady, "cni plugin not initialized"},
		"no network needed":   {inWait(step.KubeletWait, noNetwork, nothing, brief, func(s *Snapshot) { s.API.Spec.HostNetwork = true }), Unknown, ""},
		"pull back-off":       {inWait(step.KubeletWait, waits("ImagePullBackOff")), PullFailed, "(ImagePullBackOff)"},
		"pull is tried again": {inWait(step.PullImage, waits("ImagePullBackOff"), calling), Unknown, ""},
		"missing key":         {inWait(step.KubeletWait, waits("CreateContainerConfigError")), ContainerConfigError, "container app"},

		"runtime is down":          {inWait(step.KubeletWait, withInit, func(s *Snapshot) { s.Node.Runtime.Down = "connection refused" }), RuntimeDown, "connection refused"},
		"database is frozen":       {inWait(step.RunPodSandbox, calling, database), MountBlocked, "the runtime's database is blocked on a frozen filesystem"},
		"database beside a hook":   {inWait(step.PostStartHook, about("app"), calling, database), HookHung, ""},
		"one failure":              {inWait(step.RunPodSandbox, failed("no address left")), Unknown, "yet to try again: no address left"},
		"asleep on the pod's file": {inWait(step.StartContainer, calling, scanned), Unknown, "the runtime is asleep in the kernel"},
		"processes cannot be seen": {inWait(step.StartContainer, calling, func(s *Snapshot) { s.Node.Host.Blind = "not root" }), Unknown, "not root"},
	} {
		cause := Explain(c.seen)
		all := fmt.Sprint(cause.Summary, cause.Evidence)
		if cause.Code != c.code || !strings.Contains(all, c.says) || cause.Advice == "" || strings.Contains(all, "s3cret") {
			t.Errorf("%s: got %q %s, want %q and %q", name, cause.Code, all, c.code, c.says)
		}
	}
}

func TestShimDisagreesOnlyWhenTheRuntimeHadTimeToLearn(t *testing.T) {
	for name, c := range map[string]struct {
		shim Shim
		want int
	}{
		"long ago":      {Shim{Tasks: []Task{{ID: "c1", State: "stopped", Since: probedAt.Add(-time.Minute)}}}, 1},
		"just now":      {Shim{Tasks: []Task{{ID: "c1", State: "stopped", Since: probedAt.Add(-time.Second)}}}, 0},
		"an old answer": {Shim{Unanswered: "State", Tasks: []Task{{ID: "c1", State: "created"}}}, 0},
		"they agree":    {Shim{Tasks: []Task{{ID: "c1", State: "running"}}}, 0},
	} {
		if got := inWait(step.StopContainer, withShim(c.shim)).disagreements(); len(got) != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

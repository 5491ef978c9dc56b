package diagnose

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// inWait is inCall with no call in flight, and with a pod that the API and the runtime both have as running.
func inWait(name step.Name, changes ...func(*evidence.Snapshot)) evidence.Snapshot {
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
	return withWaits(s)
}

// explainSteadily is Explain. It also requires that a cause still holds once the wait has the name that the cause gave it.
func explainSteadily(t *testing.T, s evidence.Snapshot) Cause {
	t.Helper()
	cause := Explain(s)
	if s.Step.Is(step.Assumed) && s.MayHide(cause.Step) {
		s.Step = cause.Step
		if again := Explain(s); again.Code != cause.Code || again.Step != cause.Step {
			t.Errorf("%q names the step %s, and then becomes %+v", cause.Summary, cause.Step, again)
		}
	}
	return cause
}

func TestExplain(t *testing.T) {
	const long = time.Minute
	var (
		about = func(container string) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) { s.Container = container }
		}
		deleted  = func(s *evidence.Snapshot) { s.Deleting = true }
		calling  = func(s *evidence.Snapshot) { s.Call = s.Since }
		brief    = func(s *evidence.Snapshot) { s.Since = probedAt.Add(-time.Second) }
		apiAway  = func(s *evidence.Snapshot) { s.Node.APIStale = true }
		snapshot = func(s *evidence.Snapshot) { s.Hidden = step.With(step.Lifecycle) }
		nothing  = func(s *evidence.Snapshot) { s.Node.Runtime.Pods = nil }
		failed   = func(text string) func(*evidence.Snapshot) { return func(s *evidence.Snapshot) { s.LastError = text } }
		after    = func(name step.Name, outcome step.Outcome, text string, code int32) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) {
				s.Failure = evidence.Failure{Step: name, Outcome: outcome, Error: text, ExitCode: code, At: probedAt.Add(-time.Second)}
			}
		}
		stale = func(s *evidence.Snapshot) { s.Failure.At = probedAt.Add(-time.Hour) }
		stops = func(with evidence.Disposition) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) {
				s.Call, s.Granted = s.Since, time.Hour
				s.Host.Processes = []evidence.Process{but(inApp(nil), func(p *evidence.Process) { p.Main, p.NamespaceInit, p.Sigterm = true, true, with })}
			}
		}
		quits = func(s *evidence.Snapshot) {
			s.API.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{StopSignal: new(corev1.SIGQUIT)}
		}
		waits = func(reason string) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) {
				s.Container = "app"
				s.API.Status.ContainerStatuses[0].State = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: "s3cret"}}
			}
		}
		httpHook = func(s *evidence.Snapshot) {
			s.API.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/s3cret"}}}
			held := s.Node.Runtime.Pods["u"]
			s.Container, held.Containers, s.Work = "app", held.Containers[:1], workerIn("lifecycle.(*handlerRunner).runHTTPHandler", "(*Kubelet).SyncPod")
		}
		withInit = func(s *evidence.Snapshot) { s.API.Spec.InitContainers = []corev1.Container{{Name: "setup"}} }
		dead     = func(policy corev1.RestartPolicy) func(*evidence.Snapshot) {
			return func(s *evidence.Snapshot) {
				s.API.Spec.RestartPolicy, s.API.Status = policy, corev1.PodStatus{Phase: corev1.PodPending}
				s.Node.Runtime.Pods["u"] = &evidence.RuntimePod{Sandboxes: []evidence.Sandbox{{ID: "s"}}, Containers: []evidence.Container{{Name: "app", State: evidence.Created}}}
			}
		}
		held = func(s *evidence.Snapshot) {
			s.Deleting, s.API.Finalizers, s.API.DeletionGracePeriodSeconds = true, []string{"example.com/backup"}, new(int64)
		}
		noNetwork = func(s *evidence.Snapshot) { s.Node.Runtime.NetworkNotReady = "cni plugin not initialized" }
		database  = func(s *evidence.Snapshot) {
			s.Node.Host.Runtime = evidence.Process{PID: 1001, Name: "containerd", Threads: asleepIn("percpu_rwsem_wait vfs_write", long)}
			s.Node.Host.Runtime.Threads[0].File = "/data/io.containerd.metadata.v1.bolt/meta.db"
		}
		mounted = func(s *evidence.Snapshot) {
			s.Volumes.Unreleased = []evidence.Volume{{Name: "data", State: evidence.VolumeMounted}}
		}
		scanned = func(s *evidence.Snapshot) {
			s.Host.Blocked = []evidence.BlockedThread{{Role: evidence.AsRuntime, Thread: asleepIn("fanotify_handle_event", long)[0]}}
		}
		nested = func(s *evidence.Snapshot) {
			s.Container, s.API.Spec.Containers[0].VolumeMounts = "app", []corev1.VolumeMount{
				{Name: "inner", MountPath: "/data/in/"}, {Name: "outer", MountPath: "/data"}, {Name: "alike", MountPath: "/data/in/nf"},
			}
			s.Host.Processes = []evidence.Process{inApp(asleepIn("nfs4_proc_getattr", long))}
			s.Host.Processes[0].Threads[0].Mount.Inside = "/data/in/nfs"
		}
	)
	for name, c := range map[string]struct {
		seen evidence.Snapshot
		code Code
		says string // in the summary or the evidence
	}{
		"hook before a container":   {inWait(step.PostStartHook, httpHook), "hook-hung", "it holds up container side and would hold up the pod's deletion"},
		"hook of a deleted pod":     {inWait(step.PostStartHook, httpHook, deleted), "hook-hung", "has not returned; this holds up the pod's deletion"},
		"preStop hook":              {inWait(step.PreStopHook, about("app"), deleted, calling), "hook-hung", "the preStop hook of container app"},
		"hook on a mount":           {inWait(step.PostStartHook, nested), "mount-blocked", "blocked on volume inner,"},
		"init container runs":       {inWait(step.InitContainer, about("app")), "init-running", "init container app has not exited"},
		"init container has exited": {inWait(step.InitContainer, about("app"), nothing), Unknown, ""},

		"dead sandbox":                       {inWait(step.KubeletWait, dead(corev1.RestartPolicyNever), failed("open /run/x: denied")), "sandbox-not-retried", "open <path>: denied"},
		"sandbox has only just died":         {inWait(step.KubeletWait, dead(corev1.RestartPolicyNever), brief), Unknown, ""},
		"a retry that a snapshot cannot see": {inWait(step.KubeletWait, dead(corev1.RestartPolicyAlways), snapshot), Unknown, "without the proxy"},

		"still in Init":     {inWait(step.KubeletWait, withInit), "status-mismatch", "containers app, side are running; init container setup is gone"},
		"init has vanished": {inWait(step.KubeletWait, withInit, func(s *evidence.Snapshot) { s.Vanished = []string{"setup"} }), "status-mismatch", "without the kubelet removing it"},
		"missed exit":       {inWait(step.KubeletWait, func(s *evidence.Snapshot) { s.Node.Runtime.Pods["u"].Containers[1].State = evidence.Exited }), "status-mismatch", "the runtime says that it is exited"},
		"status lags":       {inWait(step.KubeletWait, nothing, brief), Unknown, ""},
		"API is away":       {inWait(step.KubeletWait, withInit, apiAway), Unknown, ""},

		"finalizer":                 {inWait(step.KubeletWait, held, nothing), "finalizer", "finalizer example.com/backup"},
		"finalizer on a live pod":   {inWait(step.KubeletWait, held), Unknown, ""},
		"finalizer behind a volume": {inWait(step.KubeletWait, held, nothing, mounted, func(s *evidence.Snapshot) { s.Volumes.SomeRemoved = true }), "volume-not-released", "volume data is still mounted"},
		"umount hangs": {inWait(step.VolumeTeardown, deleted, mounted,
			withProcesses(evidence.Process{PID: 1011, Name: "umount", Role: evidence.AsMounter, Head: true, Started: probedAt.Add(-long)})), "volume-not-released", "umount (1011) has run for 1m"},

		"no network":          {inWait(step.KubeletWait, noNetwork, nothing), "network-not-ready", "cni plugin not initialized"},
		"no network needed":   {inWait(step.KubeletWait, noNetwork, nothing, brief, func(s *evidence.Snapshot) { s.API.Spec.HostNetwork = true }), Unknown, ""},
		"pull back-off":       {inWait(step.KubeletWait, waits("ImagePullBackOff")), "pull-failed", "(ImagePullBackOff)"},
		"pull is tried again": {inWait(step.PullImage, waits("ImagePullBackOff"), calling), Unknown, ""},
		"missing key":         {inWait(step.KubeletWait, waits("CreateContainerConfigError")), "container-config-error", "container app"},

		"runtime is down":                  {inWait(step.KubeletWait, withInit, func(s *evidence.Snapshot) { s.Node.Runtime.Down = "connection refused" }), "runtime-down", "connection refused"},
		"database is frozen":               {inWait(step.RunPodSandbox, calling, database), "mount-blocked", "the runtime's database is blocked on a frozen filesystem"},
		"database beside a hook":           {inWait(step.PostStartHook, about("app"), calling, database), "hook-hung", ""},
		"one failure":                      {inWait(step.KubeletWait, nothing, brief, after(step.RunPodSandbox, step.Error, "pool exhausted", 0)), "step-failed", "RunPodSandbox failed, and the kubelet will try again: pool exhausted"},
		"a failure that was never retried": {inWait(step.KubeletWait, nothing, brief, after(step.RunPodSandbox, step.Error, "pool exhausted", 0), stale), Unknown, ""},
		"first failed pull":                {inWait(step.KubeletWait, waits("ErrImagePull"), after(step.PullImage, step.Error, "not found", 0)), "pull-failed", "(ErrImagePull): not found"},
		"hook was cut":                     {inWait(step.KubeletWait, waits("CrashLoopBackOff"), after(step.PostStartHook, step.Cut, "crilens cut PostStartHook", 0)), "cut-by-deadline", "because crilens cut PostStartHook"},
		"hook fails":                       {inWait(step.KubeletWait, waits("CrashLoopBackOff"), after(step.PostStartHook, step.Error, "the command exited with 1", 1)), "hook-failed", "exited with 1"},
		"hook dies with its container":     {inWait(step.KubeletWait, waits("CrashLoopBackOff"), after(step.PostStartHook, step.Error, "the command exited with 137", 137)), "crash-loop", ""},
		"hook finds no container":          {inWait(step.KubeletWait, waits("CrashLoopBackOff"), after(step.PostStartHook, step.Error, "cannot exec in a stopped state", 0)), "crash-loop", ""},
		"handles its signal":               {inWait(step.StopContainer, stops(evidence.SignalCaught)), "draining", "of which 59m is left"},
		"has not taken its signal":         {inWait(step.StopContainer, stops(evidence.SignalPending)), Unknown, ""},
		"discards its signal":              {inWait(step.StopContainer, stops(evidence.SignalDefault)), "sigterm-ignored", "ends in 59m"},
		"has another signal":               {inWait(step.StopContainer, stops(evidence.SignalDefault), quits), Unknown, ""},
		"asleep on the pod's file":         {inWait(step.StartContainer, calling, scanned), Unknown, "the runtime is asleep in the kernel"},
		"processes cannot be seen":         {inWait(step.StartContainer, calling, func(s *evidence.Snapshot) { s.Node.Host.Blind = "not root" }), Unknown, "not root"},
	} {
		cause := explainSteadily(t, c.seen)
		all := fmt.Sprint(cause.Summary, cause.Evidence)
		if cause.Code != c.code || !strings.Contains(all, c.says) || cause.Advice == "" || strings.Contains(all, "s3cret") {
			t.Errorf("%s: got %q %s, want %q and %q", name, cause.Code, all, c.code, c.says)
		}
	}
}

func TestShimDisagreesOnlyWhenTheRuntimeHadTimeToLearn(t *testing.T) {
	for name, c := range map[string]struct {
		shim evidence.Shim
		want int
	}{
		"long ago":      {evidence.Shim{Tasks: []evidence.Task{{ID: "c1", State: "stopped", Since: probedAt.Add(-time.Minute)}}}, 1},
		"just now":      {evidence.Shim{Tasks: []evidence.Task{{ID: "c1", State: "stopped", Since: probedAt.Add(-time.Second)}}}, 0},
		"an old answer": {evidence.Shim{Unanswered: "State", Tasks: []evidence.Task{{ID: "c1", State: "created"}}}, 0},
		"they agree":    {evidence.Shim{Tasks: []evidence.Task{{ID: "c1", State: "running"}}}, 0},
	} {
		if got := disagreements(inWait(step.StopContainer, withShim(c.shim))); len(got) != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

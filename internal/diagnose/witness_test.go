package diagnose

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// kubeletIn is a goroutine of the kubelet that has long been in the functions, innermost first.
func kubeletIn(functions ...string) evidence.Goroutine {
	g := evidence.Goroutine{Role: evidence.AsKubelet, Wait: "select", Pod: "u", Still: time.Minute}
	for _, f := range functions {
		g.Frames = append(g.Frames, evidence.Frame{Function: "k8s.io/kubernetes/pkg/kubelet/" + f})
	}
	return g
}

func workerIn(functions ...string) []evidence.Goroutine {
	return []evidence.Goroutine{kubeletIn(append(functions, "(*podWorkers).podWorkerLoop")...)}
}

type change = func(*evidence.Snapshot)

func callsHidden(s *evidence.Snapshot) { s.Hidden = step.With(step.Lifecycle) }

// A verdict is the cause that a snapshot must get, and words that it must have.
type verdict struct {
	seen evidence.Snapshot
	code Code
	says string
}

func requireVerdicts(t *testing.T, verdicts map[string]verdict) {
	t.Helper()
	for name, v := range verdicts {
		cause := explainSteadily(t, v.seen)
		if all := fmt.Sprint(cause.Summary, cause.AdviceForOperator()); cause.Code != v.code || !strings.Contains(all, v.says) {
			t.Errorf("%s: got %s: %s; want %s and %q", name, cause.Code, all, v.code, v.says)
		}
	}
}

func TestHookThatMakesNoCallNeedsAWitness(t *testing.T) {
	var (
		exec, http = &corev1.LifecycleHandler{Exec: &corev1.ExecAction{}}, &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{}}
		main       = evidence.Process{Role: evidence.InContainer, ContainerID: "c1", Head: true, Main: true, Sigterm: evidence.SignalCaught}
		execFor    = func(age time.Duration) change {
			return withProcesses(evidence.Process{Role: evidence.InContainer, ContainerID: "c1", Head: true, Started: probedAt.Add(-age)})
		}
		stops = func(hook *corev1.LifecycleHandler, changes ...change) evidence.Snapshot {
			return inWait(step.PreStopHook, append([]change{callsHidden, withProcesses(main), func(s *evidence.Snapshot) {
				s.Container, s.Deleting, s.Host.At = "app", true, probedAt
				s.API.DeletionTimestamp, s.API.DeletionGracePeriodSeconds = new(metav1.NewTime(probedAt.Add(time.Minute))), new(int64(120))
				s.API.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: hook}
			}}, changes...)...)
		}
		// killing has the goroutines of containers app and side in these functions.
		killing = func(functions ...string) change {
			return func(s *evidence.Snapshot) {
				s.Work = workerIn("(*Kubelet).SyncTerminatingPod")
				for i, f := range functions {
					g := kubeletIn(f, "(*kubeGenericRuntimeManager).killContainer")
					g.Container, g.Depth = fmt.Sprint("c", i+1), 1
					s.Work = append(s.Work, g)
				}
			}
		}
		starts = func(hook *corev1.LifecycleHandler, worker ...string) evidence.Snapshot {
			return inWait(step.PostStartHook, callsHidden, withProcesses(main), func(s *evidence.Snapshot) {
				held := s.Node.Runtime.Pods["u"]
				s.Container, held.Containers, s.API.Status, s.Host.At = "app", held.Containers[:1], corev1.PodStatus{}, probedAt
				if s.API.Spec.Containers[0].Lifecycle = (&corev1.Lifecycle{PostStart: hook}); worker != nil {
					s.Work = workerIn(worker...)
				}
			})
		}
		stillPulling = func(s *evidence.Snapshot) {
			s.Work = workerIn("images.(*imageManager).pullImage", "(*Kubelet).SyncPod")
		}
	)
	const hook, stop = "(*kubeGenericRuntimeManager).executePreStopHook", "v1.(*runtimeServiceClient).StopContainer"
	for name, c := range map[string]struct {
		seen  evidence.Snapshot
		stage evidence.Stage
		code  Code
	}{
		"preStop runs":                      {stops(http, killing(hook, stop)), evidence.InPreStop, "hook-hung"},
		"only another's preStop runs":       {stops(http, killing(stop, hook)), evidence.Signalled, "draining"},
		"preStop has returned":              {stops(exec, killing(stop), execFor(time.Minute)), evidence.Signalled, "draining"},
		"runc has yet to signal":            {stops(exec, killing(stop), withProcesses(evidence.Process{Verb: "kill", ContainerID: "c1"})), evidence.Signalled, Unknown},
		"the stop has only just begun":      {stops(exec, killing(stop), func(s *evidence.Snapshot) { s.Since = probedAt }), evidence.Signalled, Unknown},
		"the stop has not begun":            {stops(http, stillPulling), evidence.StopNotBegun, Unknown},
		"no stacks, and its process":        {stops(exec, execFor(time.Minute)), evidence.InPreStop, "hook-hung"},
		"no stacks, and no process":         {stops(exec), evidence.PastPreStop, "draining"},
		"no stacks, and an older shell":     {stops(exec, execFor(time.Hour)), evidence.PastPreStop, "draining"},
		"no stacks, and maybe a probe":      {stops(exec, execFor(time.Second)), evidence.StageUnseen, Unknown},
		"no stacks, and an HTTP hook":       {stops(http), evidence.StageUnseen, Unknown},
		"postStart runs":                    {starts(http, "lifecycle.(*handlerRunner).Run"), evidence.InPostStart, "hook-hung"},
		"the next container's image":        {starts(http, "images.(*imageManager).pullImage"), evidence.PastPostStart, Unknown},
		"postStart is yet to come":          {starts(http, "v1.(*runtimeServiceClient).StartContainer"), evidence.StageUnseen, Unknown},
		"no stacks, and postStart has gone": {starts(exec), evidence.PastPostStart, Unknown},
	} {
		if stage, cause := Stages(c.seen)["c1"], Explain(c.seen); stage != c.stage || cause.Code != c.code {
			t.Errorf("%s: the stage is %d and the cause %s, want %d and %s", name, stage, cause.Code, c.stage, c.code)
		}
	}
	if guess := Explain(stops(http)); !guess.Is(Guess) || !strings.Contains(guess.Summary, "may be running") {
		t.Errorf("a hook that nothing shows is not told as a guess: %+v", guess)
	}
}

func TestReservedNameIsLookedUp(t *testing.T) {
	const id = "5f0c"
	var (
		holds = func(sandboxes ...evidence.Sandbox) change {
			return func(s *evidence.Snapshot) {
				s.API.Status, s.Node.Runtime.Pods["u"] = corev1.PodStatus{Phase: corev1.PodPending}, &evidence.RuntimePod{Sandboxes: sandboxes}
			}
		}
		dead, running = evidence.Sandbox{ID: id, Foreign: true}, evidence.Sandbox{ID: id, Foreign: true, Ready: true}
		refused       = func(s *evidence.Snapshot) {
			s.Repeats, s.ErrorClass, s.LastError = 3, step.NameReserved, `failed to reserve sandbox name "web": name "web" is reserved for "`+id+`"`
		}
		atWork = func(s *evidence.Snapshot) {
			s.Work = []evidence.Goroutine{{Role: evidence.AsRuntime, Still: time.Minute, Frames: []evidence.Frame{{Function: "x.test/server.(*criService).RunPodSandbox"}}}}
		}
		container = func(s *evidence.Snapshot) {
			s.Container, s.Node.Runtime.Pods["u"].Containers = "app", []evidence.Container{{ID: id, Name: "app", State: evidence.Created, Foreign: true}}
		}
	)
	requireVerdicts(t, map[string]verdict{
		"dead":                   {inWait(step.RunPodSandbox, holds(dead), refused), "name-reserved", "crictl rmp " + id},
		"dead, with no proxy":    {inWait(step.KubeletWait, holds(dead), callsHidden), "name-reserved", "crictl rmp " + id},
		"a container":            {inWait(step.KubeletWait, holds(evidence.Sandbox{Ready: true}), container, callsHidden), "name-reserved", "crictl rm " + id},
		"running":                {inWait(step.RunPodSandbox, holds(running), refused), "name-reserved", "crictl inspectp " + id},
		"being worked on":        {inWait(step.RunPodSandbox, holds(), refused, atWork), "retry-loop", "still at work on an earlier RunPodSandbox"},
		"nothing shows who":      {inWait(step.RunPodSandbox, holds(), refused), "retry-loop", "may still hold it"},
		"the attempt has ended":  {inWait(step.RunPodSandbox, holds(evidence.Sandbox{ID: id, Ready: true}), refused), "retry-loop", "may still hold it"},
		"another attempt's name": {inWait(step.KubeletWait, holds(dead, evidence.Sandbox{Attempt: 0}), callsHidden), Unknown, ""},
	})
}

func TestStoryIsCheckedAgainstTheRecords(t *testing.T) {
	var (
		initEnded = func(reason string, limit string) change {
			return func(s *evidence.Snapshot) {
				limits := corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(limit)}
				s.API.Spec.RestartPolicy, s.API.Spec.InitContainers = corev1.RestartPolicyNever, []corev1.Container{{Name: "setup", Resources: corev1.ResourceRequirements{Limits: limits}}}
				s.API.Status = corev1.PodStatus{Phase: corev1.PodPending, InitContainerStatuses: []corev1.ContainerStatus{
					{Name: "setup", State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: reason}}},
				}}
				s.Node.Runtime.Pods["u"] = &evidence.RuntimePod{Sandboxes: []evidence.Sandbox{{ID: "s"}}, Containers: []evidence.Container{{Name: "setup", State: evidence.Exited}}}
			}
		}
		loops = func(text string, inFlight time.Duration) change {
			return func(s *evidence.Snapshot) {
				s.Repeats, s.LastError, s.Call = 3, text, probedAt.Add(-inFlight)
				s.Failure = evidence.Failure{Step: s.Step, Outcome: step.Error, Error: text, Took: 10 * time.Second}
			}
		}
		noMemory = func(s *evidence.Snapshot) { s.Limits.Memory = &evidence.Limit{} }
		syncs    = func(s *evidence.Snapshot) { s.Work = workerIn("novel.Feature", "(*Kubelet).SyncPod") }
		queued   = func(s *evidence.Snapshot) {
			s.Pull = evidence.Pull{Phase: evidence.PullInQueue, Ahead: []evidence.Pull{{}}}
		}
		pulls = func(s *evidence.Snapshot) {
			s.Work = workerIn("images.(*imageManager).pullImage", "(*Kubelet).SyncPod")
		}
		noStatus = func(s *evidence.Snapshot) { s.API.Status.ContainerStatuses = nil }
		idle     = func(s *evidence.Snapshot) {
			s.Work = workerIn()
			s.Work[0].Wait = "chan receive"
		}
		starved = func(s *evidence.Snapshot) {
			s.Node.Host.Kubelet = evidence.Process{Threads: []evidence.Thread{{State: 'R'}}, CPU: evidence.CPUUse{Over: time.Minute, Waited: time.Minute}}
		}
		once     = func(s *evidence.Snapshot) { s.Repeats = 1 }
		graceRan = func(still time.Duration) change {
			return func(s *evidence.Snapshot) {
				g := kubeletIn("(*criService).waitContainerStop", "(*criService).StopContainer")
				g.Role, g.Still = evidence.AsRuntime, still
				s.Granted, s.Work = 30*time.Second, []evidence.Goroutine{g}
				s.Host.Processes = []evidence.Process{{Role: evidence.InContainer, ContainerID: "c1", Head: true, Main: true}}
			}
		}
		relist = func(still time.Duration) change {
			return func(s *evidence.Snapshot) {
				s.Container, s.Work = "app", workerIn("container.(*cache).GetNewerThan")
				s.Node.Stacks.Kubelet = []evidence.Goroutine{kubeletIn("pleg.(*GenericPLEG).Relist")}
				s.Node.Stacks.Kubelet[0].Still = still
			}
		}
		standing = func(pullStall time.Duration, contested bool) change {
			return func(s *evidence.Snapshot) {
				s.Container, s.PullStall, s.Pull = "next", pullStall, evidence.Pull{
					Phase: evidence.PullDownloading, Layers: []evidence.Layer{{Done: 1, Size: 2, Held: true}}, Contested: contested,
					Idle: 10 * time.Second, NodeIdle: 10 * time.Second,
				}
			}
		}
	)
	requireVerdicts(t, map[string]verdict{
		"a child was killed for memory":        {inWait(step.KubeletWait, initEnded("OOMKilled", "48Mi")), "container-failed", "setup was OOMKilled, at its memory limit of 48Mi"},
		"the init container succeeded":         {inWait(step.KubeletWait, initEnded("Completed", "48Mi")), "sandbox-not-retried", ""},
		"the kubelet is busy with it":          {inWait(step.KubeletWait, initEnded("Completed", "48Mi"), syncs), "kubelet-blocked", ""},
		"a limit in thousandths":               {inWait(step.RunPodSandbox, initEnded("", "128m"), loops("OOM-killed", 0), noMemory), "limit-too-low", "128m of container setup, where m stands for milli"},
		"a retry may yet fail alike":           {inWait(step.RunPodSandbox, loops("pool exhausted", 12*time.Second)), "retry-loop", ""},
		"a retry has outlived the error":       {inWait(step.RunPodSandbox, loops("pool exhausted", time.Minute)), Unknown, ""},
		"the worker waits for its turn":        {inWait(step.KubeletWait, queued, pulls), "pull-queued", ""},
		"the worker is at other work":          {inWait(step.KubeletWait, queued, syncs), "kubelet-blocked", ""},
		"it waits for the next relist":         {inWait(step.KubeletWait, relist(0)), Unknown, ""},
		"the relist stands still":              {inWait(step.KubeletWait, relist(time.Minute)), "kubelet-blocked", ""},
		"no status, and the worker is idle":    {inWait(step.KubeletWait, callsHidden, noStatus, idle), "status-mismatch", ""},
		"no status in the middle of a sync":    {inWait(step.KubeletWait, noStatus, pulls), Unknown, ""},
		"no status, and no worker is seen":     {inWait(step.KubeletWait, callsHidden, noStatus), Unknown, ""},
		"a first retry has just begun":         {inWait(step.RunPodSandbox, loops("pool exhausted", time.Second), once), "step-failed", "is trying again"},
		"a grace period that began late":       {inCall(step.StopContainer, graceRan(10*time.Second)), Unknown, ""},
		"a grace period that has ended":        {inCall(step.StopContainer, graceRan(40*time.Second)), "runtime-blocked", ""},
		"a starved kubelet is at work on it":   {inWait(step.KubeletWait, starved), "cpu-starved", "the kubelet gets"},
		"a starved kubelet has no work for it": {inWait(step.KubeletWait, starved, idle), Unknown, ""},
		"a pause":                              {inWait(step.KubeletWait, standing(0, false)), "pull-slow", ""},
		"a pause that pullStall cuts":          {inWait(step.KubeletWait, standing(10*time.Second, false)), "pull-stalled", ""},
		"a pull that may be another's":         {inWait(step.KubeletWait, standing(0, true)), Unknown, "may be pulling an image, or queued"},
	})
}

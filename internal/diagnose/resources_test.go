package diagnose

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

type resourceCase struct {
	s    evidence.Snapshot
	code Code
	says string
}

func checkResourceCases(t *testing.T, cases map[string]resourceCase) {
	t.Helper()
	for name, c := range cases {
		if got := explainSteadily(t, c.s); got.Code != c.code || !strings.Contains(got.Summary, c.says) || strings.Contains(got.Summary+got.Advice, "/sys/") {
			t.Errorf("%s: got %s: %s; want %s: %s", name, got.Code, got.Summary, c.code, c.says)
		}
	}
}

func TestLimits(t *testing.T) {
	const noScope = "error setting cgroup config for ***: no such file or directory"
	const mi, none = 1 << 20, evidence.Unlimited
	type change = func(*evidence.Snapshot)
	exited := func(reason string, code int32, ran time.Duration, message string) change {
		return func(s *evidence.Snapshot) {
			s.Container = "app"
			s.API.Status.ContainerStatuses[0] = corev1.ContainerStatus{Name: "app", RestartCount: 2, State: corev1.ContainerState{
				Terminated: &corev1.ContainerStateTerminated{
					Reason: reason, ExitCode: code, Message: message, StartedAt: metav1.NewTime(probedAt.Add(-ran)), FinishedAt: metav1.NewTime(probedAt),
				},
			}}
		}
	}
	limit := func(s *evidence.Snapshot) {
		s.API.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
	}
	memory := func(l evidence.Limit) change { return func(s *evidence.Snapshot) { s.Limits.Memory = &l } }
	pids := func(l evidence.Limit) change { return func(s *evidence.Snapshot) { s.Limits.PIDs = &l } }
	sandboxFailed := func(text string) change {
		return func(s *evidence.Snapshot) {
			s.Failure = evidence.Failure{Step: step.RunPodSandbox, Outcome: step.Error, Error: text, At: probedAt}
		}
	}
	wait := func(changes ...change) evidence.Snapshot { return inWait(step.KubeletWait, changes...) }
	var (
		early, late = exited("OOMKilled", 137, time.Second, ""), exited("OOMKilled", 137, time.Hour, "")
		atLimit     = memory(evidence.Limit{Max: 64 * mi, Counted: true, Refusals: 3, Kills: 3})
		byNode      = memory(evidence.Limit{Max: 64 * mi, Counted: true, Kills: 3})
		noFork      = sandboxFailed("runc create failed: pthread_create failed: Resource temporarily unavailable")
	)
	checkResourceCases(t, map[string]resourceCase{
		"killed at each start":       {wait(early, limit, atLimit), "limit-too-low", "OOMKilled as it starts, at its memory limit of 64Mi"},
		"the runtime missed the OOM": {wait(exited("Error", 137, time.Second, ""), limit, atLimit), "limit-too-low", "OOMKilled"},
		"killed after an earlier OOM": {wait(exited("Error", 137, time.Second, ""), limit, memory(evidence.Limit{Max: 64 * mi, Counted: true, Refusals: 1, Kills: 1})),
			"crash-loop", "exit code 137"},
		"the pod's limit":    {wait(early, atLimit), "limit-too-low", "the pod's memory limit of 64Mi"},
		"killed after long":  {wait(late, limit, atLimit), "crash-loop", "OOMKilled after 1h"},
		"killed by the node": {wait(early, limit, byNode), "crash-loop", "the node ran out of memory; it had not reached"},
		"with no limit":      {wait(early, memory(evidence.Limit{Max: none})), "crash-loop", "as the node ran out of memory"},
		"no cgroup found":    {wait(early, limit), "crash-loop", "64Mi or because the node"},
		"v1, at the limit":   {wait(early, limit, memory(evidence.Limit{Max: none, Peak: 100 * mi, Held: 36 * mi})), "limit-too-low", "64Mi"},
		"v1, below it":       {wait(early, limit, memory(evidence.Limit{Max: 64 * mi, Peak: 40 * mi})), "crash-loop", "had not reached"},
		"v1, a big sidecar":  {wait(early, limit, memory(evidence.Limit{Max: none, Peak: 100 * mi, Held: 90 * mi})), "crash-loop", "or because the node"},
		"runc is killed":     {wait(exited("StartError", 128, 0, "OOM-killed"), limit, atLimit), "limit-too-low", "app cannot be started within"},
		"runc, by the node":  {wait(exited("StartError", 128, 0, "OOM-killed"), limit, byNode), "crash-loop", ""},
		"its scope is gone":  {wait(exited("StartError", 128, 0, noScope), limit, atLimit), "limit-too-low", "app cannot be started within"},
		"gone, by the node":  {wait(exited("StartError", 128, 0, noScope), limit, byNode), "crash-loop", ""},
		"crun is killed":     {wait(exited("StartError", 128, 0, "read from the init process"), limit, atLimit), "limit-too-low", "app cannot be started within"},
		"another error":      {wait(exited("StartError", 128, 0, "executable file not found"), limit, atLimit), "crash-loop", ""},

		"no PID for runc":           {wait(noFork, pids(evidence.Limit{Max: 3, Counted: true, Refusals: 1})), "limit-too-low", "limit of 3 processes"},
		"the same on an old kernel": {wait(noFork, pids(evidence.Limit{Max: 3})), "limit-too-low", "limit of 3 processes"},
		"the node has no PID":       {wait(noFork, pids(evidence.Limit{Max: 4096, Peak: 3})), "step-failed", ""},
		"few PIDs, and CNI fails":   {wait(sandboxFailed("plugin failed (add): EOF"), pids(evidence.Limit{Max: 3, Peak: 3})), "step-failed", ""},
	})
}

func TestCPUStarved(t *testing.T) {
	const ms = time.Millisecond
	wants := func(ran, waited time.Duration) evidence.Process {
		return but(inApp([]evidence.Thread{{State: 'R'}}), func(p *evidence.Process) { p.CPU = evidence.CPUUse{Over: 4000 * ms, Ran: ran, Waited: waited} })
	}
	hungry := wants(200*ms, 3800*ms)
	under := func(file string, throttled int64) evidence.Process {
		return but(hungry, func(p *evidence.Process) {
			p.CPU.Quota = evidence.Quota{File: file, Millicores: 50, Periods: 40, Throttled: throttled}
		})
	}
	hook := func(list ...evidence.Process) evidence.Snapshot {
		return inCall(step.PostStartHook, withProcesses(list...))
	}
	child := func(p evidence.Process) evidence.Process {
		return but(p, func(p *evidence.Process) { p.Head, p.Depth = false, 1 })
	}
	if guess := (Cause{Code: "cpu-starved", Traits: Hang | Symptom}); depth(guess) < depth(Cause{Code: "hook-hung"}) {
		t.Error("a starved daemon outlasts the proof of what holds the pod")
	}
	const own = "/sys/fs/cgroup/kubepods.slice/kubepods-podu.slice/cpu.max"
	var (
		main    = but(hungry, func(p *evidence.Process) { p.Main, p.NamespaceInit, p.Sigterm = true, true, evidence.SignalDefault })
		sleeper = inApp([]evidence.Thread{{State: 'S', Wchan: "hrtimer_nanosleep", Asleep: time.Minute}})
		runc    = but(hungry, func(p *evidence.Process) {
			p.Role, p.Verb, p.Started = evidence.AsOCIRuntime, "create", probedAt.Add(-time.Minute)
		})
		dozing  = but(runc, func(p *evidence.Process) { p.Threads = []evidence.Thread{{State: 'S'}} })
		spins   = but(runc, func(p *evidence.Process) { p.CPU.Ran = 3000 * ms })
		daemon  = but(wants(300*ms, 9000*ms), func(p *evidence.Process) { p.Role = evidence.AsRuntime })
		runtime = func(s *evidence.Snapshot) { s.Node.Host.Runtime = daemon }
		kubelet = func(s *evidence.Snapshot) { s.Node.Host.Kubelet = daemon }
	)
	checkResourceCases(t, map[string]resourceCase{
		"on a busy node":           {hook(hungry), "cpu-starved", "gets 5% of the CPU time that it wants, as the node is short"},
		"under its own limit":      {hook(under(own, 39)), "cpu-starved", "own CPU limit of 50m"},
		"a limit seldom reached":   {hook(under(own, 2)), "cpu-starved", "the node is short"},
		"under the node's limit":   {hook(under("/sys/fs/cgroup/kubepods.slice/cpu.max", 39)), "cpu-starved", "set on the node"},
		"a loop that gets its CPU": {hook(wants(3000*ms, 1000*ms)), "hook-hung", ""},
		"its own threads compete":  {hook(wants(8000*ms, 56000*ms)), "hook-hung", ""},
		"a loop that polls":        {hook(wants(10*ms, 400*ms)), "hook-hung", ""},
		"asleep on a busy node":    {inCall(step.PostStartHook, withProcesses(main, sleeper), runtime, kubelet), "hook-hung", ""},
		"asleep beside a loop":     {hook(inApp(nil), child(hungry), child(sleeper)), "hook-hung", ""},
		"deaf to SIGTERM":          {inCall(step.StopContainer, withProcesses(main), func(s *evidence.Snapshot) { s.Granted = time.Hour }), "sigterm-ignored", ""},
		"runc":                     {inCall(step.StartContainer, withProcesses(runc)), "cpu-starved", "the OCI runtime"},
		"runc between two turns":   {inCall(step.StartContainer, withProcesses(dozing)), Unknown, ""},
		"runc that spins":          {inCall(step.StartContainer, withProcesses(spins)), "oci-runtime-hung", "OCI runtime"},
		"a silent shim":            {inCall(step.StartContainer, withShim(evidence.Shim{Process: hungry, Unanswered: "State", Silent: time.Minute})), "cpu-starved", "shim"},
		"the runtime":              {inCall(step.CreateContainer, runtime, kubelet), "cpu-starved", "the container runtime"},
		"the kubelet":              {inWait(step.VolumeSetup, runtime, kubelet), "cpu-starved", "the kubelet"},
		"the kubelet, in a call":   {inCall(step.CreateContainer, kubelet), Unknown, ""},
	})
}

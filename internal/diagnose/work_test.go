package diagnose

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

func TestBlockedGoroutines(t *testing.T) {
	const (
		k, c   = "k8s.io/kubernetes/pkg/kubelet", "github.com/containerd/containerd/v2/internal/cri/server.(*criService)."
		worker = k + ".(*podWorkers).podWorkerLoop"
		ttrpc  = "github.com/containerd/ttrpc.(*Client).dispatch"
	)
	in := func(role evidence.Role, wait string, functions ...string) evidence.Goroutine {
		g := evidence.Goroutine{Role: role, Wait: wait, Pod: "u", Still: time.Minute, Frames: []evidence.Frame{{Function: "runtime.gopark"}}}
		for _, f := range functions {
			g.Frames = append(g.Frames, evidence.Frame{Function: f})
		}
		return g
	}
	var (
		work  = func(list ...evidence.Goroutine) change { return func(s *evidence.Snapshot) { s.Work = list } }
		fresh = func(g evidence.Goroutine) evidence.Goroutine { g.Still = 0; return g }
		child = func(g evidence.Goroutine) evidence.Goroutine { g.Depth = 1; return g }
		holds = func(g evidence.Goroutine) evidence.Goroutine { g.Depth, g.Holds, g.Pod = 1, true, "other"; return g }

		idle     = in(evidence.AsKubelet, "chan receive", worker)
		novel    = in(evidence.AsKubelet, "select", k+"/novel.Feature", k+".(*Kubelet).SyncPod", worker)
		locked   = in(evidence.AsKubelet, "sync.Mutex.Lock", k+"/status.(*manager).SetPodStatus", worker)
		polling  = in(evidence.AsKubelet, "select", "k8s.io/apimachinery/pkg/util/wait.loopConditionUntilContext", k+"/volumemanager.Wait", worker)
		sleeping = in(evidence.AsKubelet, "select", k+"/lifecycle.(*handlerRunner).runSleepHandler", worker)
		calling  = in(evidence.AsKubelet, "select", "k8s.io/cri-api/pkg/apis/runtime/v1.(*runtimeServiceClient).StartContainer", worker)
		starting = in(evidence.AsRuntime, "chan receive", c+"StartContainer")
		stopping = in(evidence.AsRuntime, "select", c+"waitContainerStop", c+"StopContainer")
		asksShim = in(evidence.AsRuntime, "select", ttrpc, c+"StartContainer")
		inShim   = in(evidence.AsShim, "sync.Mutex.Lock", "github.com/containerd/containerd/v2/cmd/shim/task.(*service).Start")

		heldLoop = func(s *evidence.Snapshot) {
			s.Node.Stacks.MainLoop = []evidence.Goroutine{in(evidence.AsKubelet, "syscall", k+".(*Kubelet).HandlePodAdditions")}
			s.Node.Stacks.MainLoop[0].Pod = "other"
		}
		relist = func(s *evidence.Snapshot) {
			s.Node.Stacks.Kubelet = []evidence.Goroutine{in(evidence.AsKubelet, "syscall", k+"/pleg.(*GenericPLEG).Relist")}
		}
		awaitsStatus = in(evidence.AsKubelet, "chan receive", k+"/container.(*cache).GetNewerThan", worker)

		deleted  = func(s *evidence.Snapshot) { s.Deleting = true }
		snapshot = func(s *evidence.Snapshot) { s.Hidden = step.With(step.Lifecycle) }
		inGrace  = func(s *evidence.Snapshot) { s.Granted = time.Hour }
		withRunc = withProcesses(evidence.Process{Head: true, Role: evidence.AsOCIRuntime})
		waits    = func(changes ...change) evidence.Snapshot { return inWait(step.KubeletWait, changes...) }

		starving   = evidence.Process{CPU: evidence.CPUUse{Over: time.Minute, Ran: time.Second, Waited: time.Minute}}
		slowDaemon = func(s *evidence.Snapshot) { s.Node.Host.Runtime, s.Node.Host.Kubelet = starving, starving }
		briefly    = func(g evidence.Goroutine) evidence.Goroutine { g.Still = 4 * time.Second; return g }
	)
	for name, tc := range map[string]struct {
		evidence.Snapshot
		says, function string
	}{
		"a function that is not listed": {waits(work(novel)), "the kubelet is blocked while setting up the pod", "novel.Feature"},
		"seen once":                     {Snapshot: waits(work(fresh(novel)))},
		"idle":                          {Snapshot: waits(work(idle))},
		"polling":                       {Snapshot: waits(work(polling))},
		"a sleep hook":                  {Snapshot: waits(work(sleeping))},
		"a child that gets on":          {Snapshot: waits(work(novel, child(fresh(locked))))},
		"a child in a call":             {Snapshot: waits(work(novel, child(calling)))},
		"behind a lock":                 {waits(work(locked, holds(novel))), "waits behind another pod", "novel.Feature"},
		"a holder that gets on":         {waits(work(locked, holds(fresh(novel)))), "waiting for a lock", "SetPodStatus"},
		"not admitted":                  {waits(heldLoop), "another pod: the kubelet's main loop is blocked while admitting a pod", "HandlePodAdditions"},
		"not told of its deletion":      {waits(heldLoop, deleted, work(idle)), "main loop", "HandlePodAdditions"},
		"behind a loop that stands":     {waits(relist, work(fresh(awaitsStatus))), "relist (PLEG)", "Relist"},
		"no need of the main loop":      {Snapshot: waits(heldLoop, work(polling))},

		"in the runtime":         {inCall(step.StartContainer, work(calling, starting)), "the runtime is blocked while starting the container", "StartContainer"},
		"in a snapshot":          {waits(snapshot, work(calling, starting)), "the runtime is blocked", "StartContainer"},
		"in another call":        {Snapshot: inCall(step.StopContainer, work(starting))},
		"runc is at work":        {Snapshot: inCall(step.StartContainer, work(asksShim), withRunc)},
		"in the shim":            {inCall(step.StartContainer, work(asksShim, inShim)), "the pod's shim, which waits for a lock", "task.(*service).Start"},
		"in the grace period":    {Snapshot: inCall(step.StopContainer, work(stopping), inGrace)},
		"after the grace period": {inCall(step.StopContainer, work(stopping)), "confirming that the container has exited", "waitContainerStop"},
		"a hook's command":       {Snapshot: inCall(step.PostStartHook, work(in(evidence.AsRuntime, "select", c+"execInternal", c+"ExecSync")))},

		"briefly, with CPU":       {inCall(step.StartContainer, work(briefly(starting))), "the runtime is blocked", "StartContainer"},
		"the runtime lacks CPU":   {Snapshot: inCall(step.StartContainer, work(briefly(starting)), slowDaemon)},
		"its shim lacks CPU":      {Snapshot: inCall(step.StartContainer, work(briefly(asksShim)), withProcesses(starving))},
		"the kubelet lacks CPU":   {Snapshot: waits(work(briefly(novel)), slowDaemon)},
		"too long for a shortage": {inCall(step.StartContainer, work(starting), slowDaemon), "the runtime is blocked", "StartContainer"},
	} {
		t.Run(name, func(t *testing.T) {
			cause, proven := firstProven(only("runtime-blocked", "kubelet-blocked"), tc.Snapshot)
			if proven != (tc.says != "") || proven && (!strings.Contains(cause.Summary, tc.says) || !strings.Contains(cause.Evidence[0].Text, tc.function)) {
				t.Errorf("got %+v", cause)
			}
		})
	}
}

func TestUnknownSaysThatItCouldNotLook(t *testing.T) {
	s := inCall(step.StartContainer, func(s *evidence.Snapshot) { s.Node.Stacks.Blind = []string{"could not look"} })
	if cause := Explain(s); cause.Code != Unknown || !slices.Contains(cause.Evidence, Fact{Text: "could not look"}) {
		t.Errorf("got %+v", cause)
	}
}

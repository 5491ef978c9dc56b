package diagnose

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// starvedRatio is how many times as long as it runs a process must wait to be starved: it gets a quarter of what it wants.
const starvedRatio = 3

// proveCPUStarved explains a step that waits for a process which is runnable, but seldom runs.
func proveCPUStarved(s evidence.Snapshot) (Cause, bool) {
	if _, shortOfMemory := thrashing(s); shortOfMemory {
		return Cause{}, false
	}
	for _, role := range []evidence.Role{evidence.AsCNIPlugin, evidence.AsOCIRuntime, evidence.AsMounter, evidence.InContainer} {
		for _, tree := range s.Host.Trees(role) {
			at, awaited := processStep(s, tree[0])
			who := "the " + string(role)
			if role == evidence.InContainer {
				who, awaited = awaitedWorkload(s, tree[0])
			}
			if !awaited || slices.ContainsFunc(tree, pausesOnPurpose) {
				continue
			}
			if cause, ok := starved(s, who, tree...); ok {
				cause.Step = at
				if role == evidence.AsCNIPlugin || role == evidence.AsOCIRuntime {
					cause.Traits |= HoldsCall
				}
				return cause, true
			}
		}
	}
	// What is silent for want of CPU must not be advised to be killed or restarted.
	for _, shim := range s.Host.Shims {
		if cause, ok := starved(s, "the pod's shim", shim.Process); ok && s.Pod.UID != "" && needsRuntime(s) && unresponsive(s, shim) {
			return cause, true
		}
	}
	if s.Node.Runtime.Silent >= starvedFor {
		return starved(s, "the container runtime", s.Node.Host.Runtime)
	}
	return Cause{}, false
}

// proveDaemonStarved comes last: the runtime and the kubelet work for all pods, so that they are short of CPU does not
// show that this one waits for nothing else.
func proveDaemonStarved(s evidence.Snapshot) (Cause, bool) {
	try := func(who string, p evidence.Process) (Cause, bool) {
		cause, ok := starved(s, who, p)
		return cause, ok && p.CPU.Waited >= p.CPU.Over
	}
	if !s.NoCall() {
		for _, shim := range s.Host.Shims {
			if cause, ok := try("the pod's shim", shim.Process); ok && needsRuntime(s) {
				return cause, true
			}
		}
		if cause, ok := try("the container runtime", s.Node.Host.Runtime); ok || !s.Call.IsZero() {
			return cause, ok
		}
	}
	if worker, seen := podWorker(s); seen && (worker.Idle() || worker.Pauses()) {
		return Cause{}, false // more CPU would give it no more to do
	}
	return try("the kubelet", s.Node.Host.Kubelet)
}

// awaitedWorkload names a process that runc started in a container, if the step ends sooner the faster that runs.
func awaitedWorkload(s evidence.Snapshot, p evidence.Process) (string, bool) {
	container := containerOf(s, p)
	switch {
	case !s.Awaits(p):
		return "", false
	case s.Step == step.InitContainer:
		return "init " + container, true
	case s.Step == step.ExecSync:
		return "a command in " + container, !p.Main
	case !s.Step.Is(step.Hook):
		return container, p.Dying > 0 // until it is killed, it may never mean to exit
	case !p.Main:
		return "the hook of " + container, true
	}
	return container, true // the hook is an HTTP request to it
}

// pausesOnPurpose finds a command such as sleep, which more CPU for the processes beside it would not end.
func pausesOnPurpose(p evidence.Process) bool {
	return p.Pauses() && p.Threads[0].Asleep >= hangsAfter
}

// starved judges processes together, so that those which merely compete with each other are not starved.
func starved(s evidence.Snapshot, who string, processes ...evidence.Process) (Cause, bool) {
	var ran, waited float64 // in processors
	var worst evidence.Process
	for _, p := range processes {
		if p.CPU.Over < hangsAfter {
			continue
		}
		ran += float64(p.CPU.Ran) / float64(p.CPU.Over)
		waited += float64(p.CPU.Waited) / float64(p.CPU.Over)
		if p.CPU.Waited > worst.CPU.Waited {
			worst = p
		}
	}
	quota := worst.CPU.Quota
	throttled := quota.Throttled > 0 && 2*quota.Throttled >= quota.Periods
	if !slices.ContainsFunc(processes, evidence.Process.Runnable) || waited < 0.5 || waited < starvedRatio*ran || ran >= 0.5 && !throttled {
		return Cause{}, false
	}

	cause := Cause{Evidence: []Fact{{PID: worst.PID, Text: fmt.Sprintf("in %s, the threads of %s ran for %s and waited %s for a processor",
		safetext.Duration(worst.CPU.Over), worst.Ref(), worst.CPU.Ran.Round(time.Millisecond), worst.CPU.Waited.Round(time.Millisecond))}}}
	gets := fmt.Sprintf("%s gets %.0f%% of the CPU time that it wants", who, max(1, 100*ran/(ran+waited)))
	limit := resource.NewMilliQuantity(quota.Millicores, resource.DecimalSI)
	if throttled {
		cause.Evidence = append(cause.Evidence, Fact{Path: quota.File,
			Text: fmt.Sprintf("the limit of %s in %s ran out in %d of %d periods", limit, quota.File, quota.Throttled, quota.Periods)})
	}
	switch {
	case throttled && s.Pod.UID != "" && strings.Contains(strings.ReplaceAll(quota.File, "_", "-"), "pod"+s.Pod.UID):
		cause.Summary = fmt.Sprintf("%s, as the pod's own CPU limit of %s throttles it", gets, limit)
		cause.Advice, cause.Command = "raise or remove the CPU limit in the pod's template; see the limits", showLimits(s)
		cause.Traits = Workload
	case throttled:
		cause.Summary = gets + ", as a CPU limit that is set on the node, and not by the pod, throttles it"
		cause.Advice = "ask the node's operator to raise that limit"
		cause.OperatorAdvice = "raise that cgroup's limit, which is CPUQuota for a systemd unit; see it and how often it runs out"
		cause.Command, cause.Culprit = command("grep", "-H", ".", quota.File, path.Join(path.Dir(quota.File), "cpu.stat")), "cpu:"+quota.File
	default:
		cause.Summary = gets + ", as the node is short of CPU"
		cause.Advice = "ask the node's operator to find what is using the CPU"
		cause.OperatorAdvice = "move load off the node, or reserve CPU with kubeReserved and systemReserved; see what uses it"
		if worst.Role == evidence.InContainer {
			cause.Advice = "raise the container's CPU request, which sets its share of a busy node, or " + cause.Advice
			cause.OperatorAdvice = "raise the container's CPU request, which sets its share, or move load off the node; see what uses it"
		}
		cause.Command, cause.Culprit = "top -b -n 1 | head -n 20", "cpu"
	}
	return cause, true
}

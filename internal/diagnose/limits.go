package diagnose

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// startsWithin is the age up to which a container that ends has failed to start.
	startsWithin = time.Minute
	// runcTasks is more than the threads and processes that runc has in a pod's cgroup while it starts a container.
	runcTasks = 10
)

// The errors of runc, crun and CRI-O. When the OCI runtime's child dies early, they say only that it is gone, or
// that its cgroup is: systemd removes a scope that has become empty.
var (
	memoryError = lazy.Regexp(`OOM-killed|unable to set memory limit|memory limit (could be |\d+ )?too low`)
	forkError   = lazy.Regexp(`(?i)resource temporarily unavailable|failed to create new OS thread`)
	childDied   = lazy.Regexp(`(?i)signal: killed|cannot allocate memory|procReady not received|final child's PID|` +
		`(init-p|container process|container init).*(EOF|connection reset by peer|broken pipe)|^(connection reset by peer|broken pipe)$|` +
		`cannot start a (stopped process|container that has stopped)|read from the init process|` +
		`(error setting cgroup config|unable to apply cgroup configuration).*no such (file or directory|device|process)`)
)

// A failedStart is a sandbox or a container that did not get going.
type failedStart struct {
	// container is empty for the sandbox.
	container string
	// error is the runtime's. It is empty if the container's own program ran, and for a sandbox whose calls are not seen.
	error string
	ran   bool
	facts []Fact
}

func (f failedStart) String() string {
	if f.container == "" {
		return "the pod's sandbox"
	}
	return "container " + f.container
}

// unseen is set for a sandbox that is only known to be missing.
func (f failedStart) unseen() bool { return f.error == "" && !f.ran }

// proveLimitTooLow explains a sandbox or a container that runs into a limit of the pod before it has got going.
func proveLimitTooLow(s evidence.Snapshot) (Cause, bool) {
	start, ok := findFailedStart(s)
	if !ok {
		return thrashing(s)
	}
	cause, ok := memoryTooLow(s, start)
	if !ok {
		cause, ok = pidsTooLow(s, start)
	}
	cause.Evidence = append(cause.Evidence, start.facts...)
	if _, reported := backingOff(s); reported {
		cause.Traits |= Silent
	}
	return cause, ok
}

// thrashing explains a program that is not killed at its limit, as its memory is pages of files, but has to read them again
// and again. That costs CPU time too, so a CPU limit may throttle it meanwhile.
func thrashing(s evidence.Snapshot) (Cause, bool) {
	const readPerFault, rereads = 64 << 10, 4 // the kernel reads ahead by twice that
	for _, p := range s.Host.Processes {
		limit, name, limited := memoryLimit(s, s.ContainerName(p.ContainerID))
		full := limited && s.Limits.Memory != nil && s.Limits.Memory.Current >= limit.Value()*9/10
		if full && p.Role == evidence.InContainer && s.Awaits(p) && p.CPU.Ran > 0 && p.MajorFaults*readPerFault >= rereads*limit.Value() {
			return Cause{
				Summary: fmt.Sprintf("%s in %s keeps reading its pages from disk, as they do not fit within %s", p.Name, containerOf(s, p), name),
				Advice:  "raise the memory limit in the pod's template; see the limits", Command: showLimits(s), Traits: Workload | Hang,
				Evidence: append(memoryFacts(s), Fact{Text: fmt.Sprintf("%s has had %d major page faults", p.Ref(), p.MajorFaults), PID: p.PID}),
			}, true
		}
	}
	return Cause{}, false
}

func findFailedStart(s evidence.Snapshot) (failedStart, bool) {
	reason, backOff := backingOff(s)
	f, exit := s.Failure, lastExit(s)
	retrying := s.Step == f.Step && keepsFailing(s)
	switch {
	case s.Deleting:
	case f.Outcome == step.Error && (retrying || afterFailure(s, longestBackOff)) &&
		slices.Contains([]step.Name{step.RunPodSandbox, step.CreateContainer, step.StartContainer}, f.Step):
		start := failedStart{error: f.Error, facts: []Fact{failureFact(s)}}
		if f.Step != step.RunPodSandbox {
			start.container = s.Container
		}
		return start, f.Error != ""
	case backOff && exit.Reason == "StartError":
		phrases, _, _ := strings.Cut(exit.Message, "\n")
		return failedStart{container: s.Container, error: phrases, facts: kubeletSays(s, reason)}, phrases != ""
	case backOff:
		return failedStart{container: s.Container, ran: true, facts: kubeletSays(s, reason)}, ranFor(s) < startsWithin
	case s.MayHide(step.RunPodSandbox) && s.Node.ListedAnew() && !s.InRuntime().Alive() && len(s.InRuntime().Containers) == 0:
		return failedStart{facts: []Fact{{Text: "the runtime has no sandbox of the pod running"}}}, true
	}
	return failedStart{}, false
}

func memoryTooLow(s evidence.Snapshot, start failedStart) (Cause, bool) {
	limit, name, limited := memoryLimit(s, start.container)
	whose := whoseMemory(s, start.container)
	cause := Cause{
		Summary: fmt.Sprintf("%s cannot be started within %s", start, name),
		Advice:  "raise the memory limit in the pod's template; see the limits", Command: showLimits(s),
		Evidence: memoryFacts(s), Traits: Workload,
	}
	if slices.ContainsFunc(s.Specs(), limitInThousandths) {
		cause.Advice = "write the memory limit with Mi, as m means thousandths of a byte; see the limits"
	}
	// Below this, the runtime may refuse the limit before anything has been counted against it.
	const refusable = 16 << 20
	switch {
	case !limited:
		return Cause{}, false
	case start.ran:
		cause.Summary = fmt.Sprintf("container %s is OOMKilled as it starts, at %s (%s)", s.Container, name, restartsOf(s))
		return cause, oomKilled(s) && whose == ofLimit
	case memoryError().MatchString(start.error):
		return cause, whose == ofLimit || limit.Value() < refusable
	}
	return cause, whose == ofLimit && (start.unseen() || childDied().MatchString(start.error))
}

// limitInThousandths finds a limit such as 512m, which was meant to be 512Mi.
func limitInThousandths(c corev1.Container) bool {
	limit := c.Resources.Limits[corev1.ResourceMemory]
	return !limit.IsZero() && limit.Value() < 1<<10 && limit.MilliValue()%1000 != 0
}

func pidsTooLow(s evidence.Snapshot, start failedStart) (Cause, bool) {
	pod := s.Limits.PIDs
	if pod == nil || pod.Max == evidence.Unlimited {
		return Cause{}, false
	}
	reached := pod.Refusals > 0 || !pod.Counted && pod.Peak >= pod.Max
	noRoom := !pod.Counted && pod.Peak == 0 && pod.Max-pod.Current < runcTasks // all that an older kernel shows
	limit := fmt.Sprintf("the pod's limit of %d processes and threads", pod.Max)
	summary := fmt.Sprintf("%s cannot be started within %s", start, limit)
	switch {
	case start.ran && reached && lastExit(s).ExitCode != 0 && !oomKilled(s):
		summary = fmt.Sprintf("%s exits as it starts (exit code %d), and %s has been reached", start, lastExit(s).ExitCode, limit)
	case start.unseen() && reached:
	case (reached || noRoom) && (forkError().MatchString(start.error) || childDied().MatchString(start.error)):
	default:
		return Cause{}, false
	}
	text := fmt.Sprintf("the pod's cgroup allows %d tasks and has %d", pod.Max, pod.Current) +
		when(pod.Peak > 0, fmt.Sprintf("; it has had up to %d", pod.Peak)) + when(pod.Counted, fmt.Sprintf("; it has refused %d", pod.Refusals))
	return Cause{
		Summary:        summary,
		Advice:         "make the pod start fewer processes and threads, or ask the node's operator to raise the kubelet's podPidsLimit",
		OperatorAdvice: "raise the kubelet's podPidsLimit and make the pod anew, unless the pod starts more than it should; see the limit and its use",
		Command:        command("grep", "-H", ".", path.Join(pod.Dir, "pids.max"), path.Join(pod.Dir, "pids.current")),
		Evidence:       []Fact{{Text: text, Path: pod.Dir}},
		Culprit:        when(start.container == "", "podPidsLimit"), // too low for any pod
	}, true
}

// showLimits prints the limits of the pod as a whole, and of each of its containers.
func showLimits(s evidence.Snapshot) string {
	return kubectl(s, "get", "pod", s.Pod.Name, "-o",
		"custom-columns=POD:.spec.resources.limits,INIT:.spec.initContainers[*].resources.limits,CONTAINERS:.spec.containers[*].resources.limits")
}

// A shortage says whose memory ran out.
type shortage int

const (
	ofEither shortage = iota
	ofLimit
	ofNode
)

// oomKilled reports whether the kernel ended the step's container for memory. A runtime can miss that, and report a
// plain SIGKILL.
func oomKilled(s evidence.Snapshot) bool {
	exit, cgroup := lastExit(s), s.Limits.Memory
	return exit.Reason == "OOMKilled" ||
		exit.ExitCode == exitKilled && cgroup != nil && cgroup.Kills > int64(evidence.StatusOf(s.API, s.Container).RestartCount)
}

// ranFor is how long the step's container lasted; zero if that is not known.
func ranFor(s evidence.Snapshot) time.Duration {
	if exit := lastExit(s); exit.StartedAt.Unix() > 0 {
		return max(0, exit.FinishedAt.Sub(exit.StartedAt.Time))
	}
	return 0
}

// memoryLimit is the lower of a container's limit and the pod's, and says which it is. The sandbox has only the pod's.
func memoryLimit(s evidence.Snapshot, container string) (limit resource.Quantity, name string, ok bool) {
	if own := evidence.SpecOf(s.API, container).Resources.Limits[corev1.ResourceMemory]; !own.IsZero() {
		limit, name, ok = own, "its memory limit of "+own.String(), true
	}
	// The kernel rounds a limit down to whole pages, so that the cgroup shows nothing of one that is less than a page.
	if i := slices.IndexFunc(s.Specs(), limitInThousandths); i >= 0 && (!ok || s.Specs()[i].Name == container) {
		c := s.Specs()[i]
		limit = c.Resources.Limits[corev1.ResourceMemory]
		return limit, fmt.Sprintf("the memory limit of %s of container %s, where m stands for milli", &limit, c.Name), true
	}
	const largestPage = 64 << 10
	if pod := s.Limits.Memory; pod != nil && pod.Max != evidence.Unlimited && (!ok || pod.Max < limit.Value()-largestPage) {
		limit = *resource.NewQuantity(pod.Max, resource.BinarySI)
		return limit, "the pod's memory limit" + cmp.Or(when(pod.Max == 0, ", which is less than one page"), " of "+limit.String()), true
	}
	return limit, name, ok
}

// whoseMemory goes by the pod's cgroup, as a container's own is gone with it. Cgroup v1 counts nothing for the cgroups
// below, so there it goes by the most that the pod has ever used.
func whoseMemory(s evidence.Snapshot, container string) shortage {
	limit, _, limited := memoryLimit(s, container)
	pod := s.Limits.Memory
	// The kernel charges in batches, and refuses the one that would pass the limit.
	near := func(limit int64) int64 { return limit - max(limit/20, 256<<10) }
	switch {
	case pod == nil:
		return ofEither
	case !limited:
		return ofNode
	case pod.Counted && pod.Refusals > 0:
		return ofLimit
	case pod.Counted && pod.Kills > 0:
		return ofNode
	case pod.Counted:
		return ofEither // the cgroup is newer than the kill, as after a reboot
	case pod.Peak >= near(pod.Max) || pod.Peak-pod.Held >= near(limit.Value()):
		return ofLimit
	case pod.Peak < near(limit.Value()) && !killedInEarlierSandbox(s):
		return ofNode
	}
	return ofEither
}

// killedInEarlierSandbox reports whether the pod's cgroup may have been made anew since its container ended.
func killedInEarlierSandbox(s evidence.Snapshot) bool {
	sandboxes, exit := s.InRuntime().Sandboxes, lastExit(s)
	return len(sandboxes) > 0 && !exit.FinishedAt.IsZero() && sandboxes[len(sandboxes)-1].Created.After(exit.FinishedAt.Add(time.Second))
}

// noteOOMKill gives the advice and the evidence for a container that was killed for memory, and says how that came about.
func (c *Cause) noteOOMKill(s evidence.Snapshot) (how string) {
	how = "OOMKilled" + when(ranFor(s) > 0, " after "+safetext.Duration(ranFor(s)))
	_, limit, limited := memoryLimit(s, s.Container)
	switch whose := whoseMemory(s, s.Container); {
	case whose == ofLimit:
		how += ", at " + limit
		c.Advice = "look for a leak or a burst of work, or raise the limit; see what it was doing"
	case whose == ofNode:
		how += ", as the node ran out of memory" + when(limited, "; it had not reached "+limit)
		c.Advice = "set its memory request to what it uses, or ask the node's operator to free memory; a higher limit does not help"
		c.OperatorAdvice = "set the pods' memory requests to what they use, or free memory on the node; see the kernel's report"
		c.Command = "dmesg | grep -i -e oom-kill -e 'out of memory' | tail"
	case limited:
		how += ", at " + limit + " or because the node ran out of memory"
		c.Advice = "compare its use of memory with the limit; see what it was doing"
	}
	c.Evidence = append(c.Evidence, memoryFacts(s)...)
	return how
}

func memoryFacts(s evidence.Snapshot) []Fact {
	pod := s.Limits.Memory
	if pod == nil {
		return nil
	}
	text := "the pod's cgroup has no memory limit"
	if pod.Max != evidence.Unlimited {
		text = "the pod's cgroup allows " + resource.NewQuantity(pod.Max, resource.BinarySI).String()
	}
	text += when(pod.Peak > 0, fmt.Sprintf("; it has used up to %.1fMi", float64(pod.Peak)/(1<<20)))
	text += when(pod.Counted, fmt.Sprintf("; it has run out at a limit %d times, and had %d processes killed", pod.Refusals, pod.Kills))
	return []Fact{{Text: text, Path: pod.Dir}}
}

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

// cpuShare is how processes fared with the scheduler in the last seconds. They are judged together, so that those which
// merely compete with each other are not short of CPU.
type cpuShare struct {
	ran, waited float64 // in processors
	worst       evidence.Process
}

func shareOf(processes ...evidence.Process) (share cpuShare) {
	for _, p := range processes {
		if p.CPU.Over < hangsAfter {
			continue
		}
		share.ran += float64(p.CPU.Ran) / float64(p.CPU.Over)
		share.waited += float64(p.CPU.Waited) / float64(p.CPU.Over)
		if p.CPU.Waited > share.worst.CPU.Waited {
			share.worst = p
		}
	}
	return share
}

func (c cpuShare) throttled() bool {
	quota := c.worst.CPU.Quota
	return quota.Throttled > 0 && 2*quota.Throttled >= quota.Periods
}

// short reports whether the processes got far less than they wanted. They are not hung then, even if none is runnable
// at this instant.
func (c cpuShare) short() bool {
	return c.waited >= 0.5 && c.waited >= starvedRatio*c.ran && (c.ran < 0.5 || c.throttled())
}

// starved proves that processes were short of CPU, and still want it.
func starved(s evidence.Snapshot, who string, processes ...evidence.Process) (Cause, bool) {
	share := shareOf(processes...)
	if !share.short() || !slices.ContainsFunc(processes, evidence.Process.Runnable) {
		return Cause{}, false
	}

	worst, quota, throttled := share.worst, share.worst.CPU.Quota, share.throttled()
	cause := Cause{Evidence: []Fact{{PID: worst.PID, Text: fmt.Sprintf("in %s, the threads of %s ran for %s and waited %s for a processor",
		safetext.Duration(worst.CPU.Over), worst.Ref(), worst.CPU.Ran.Round(time.Millisecond), worst.CPU.Waited.Round(time.Millisecond))}}}
	gets := fmt.Sprintf("%s gets %.0f%% of the CPU time that it wants", who, max(1, 100*share.ran/(share.ran+share.waited)))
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

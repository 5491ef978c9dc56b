package diagnose

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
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
	memoryError = regexp.MustCompile(`OOM-killed|unable to set memory limit|memory limit (could be |\d+ )?too low`)
	forkError   = regexp.MustCompile(`(?i)resource temporarily unavailable|failed to create new OS thread`)
	childDied   = regexp.MustCompile(`(?i)signal: killed|cannot allocate memory|procReady not received|final child's PID|` +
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
	case memoryError.MatchString(start.error):
		return cause, whose == ofLimit || limit.Value() < refusable
	}
	return cause, whose == ofLimit && (start.unseen() || childDied.MatchString(start.error))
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
	case (reached || noRoom) && (forkError.MatchString(start.error) || childDied.MatchString(start.error)):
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

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// After longestBackOff, the kubelet no longer tends the pod: it syncs each at least every 90 s.
const longestBackOff = evidence.BackOff + 2*time.Minute

// proveCrashLoop explains the kubelet's back-off before it restarts a container.
func proveCrashLoop(s evidence.Snapshot) (Cause, bool) {
	reason, ok := backingOff(s)
	if !ok {
		return Cause{}, false
	}
	if cause, ok := startError(s); ok {
		return cause, true
	}
	exit, restarts := lastExit(s), restartsOf(s)
	cause := Cause{
		Summary:  fmt.Sprintf("container %s keeps exiting (exit code %d, %s)", s.Container, exit.ExitCode, restarts),
		Advice:   "see why it exits",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.Container),
		Evidence: kubeletSays(s, reason),
	}
	// While the status has the exit itself, the run before that is the previous one, and the kubelet has removed it.
	if evidence.StatusOf(s.API, s.Container).State.Terminated == nil {
		cause.Command += " --previous"
	}
	if oomKilled(s) {
		cause.Summary = fmt.Sprintf("container %s was %s (%s)", s.Container, cause.noteOOMKill(s), restarts)
	}
	if s.Step != "" {
		cause.Summary += BackOffClause
	}
	return cause.withOutput(s), true
}

// BackOffClause is in the summary of a crash loop, except while the container runs.
const BackOffClause = ", and the kubelet is backing off"

// proveLivenessFailed explains the restarts of a container that the kubelet kills.
func proveLivenessFailed(s evidence.Snapshot) (Cause, bool) {
	reason, restarts := backingOff(s)
	spec, exit := evidence.SpecOf(s.API, s.Container), lastExit(s)
	for _, probe := range []*corev1.Probe{spec.StartupProbe, spec.LivenessProbe} {
		kind := map[bool]string{true: "startup", false: "liveness"}[probe == spec.StartupProbe]
		if !restarts || probe == nil || oomKilled(s) || !killedBy(s, kind, probe) {
			continue
		}
		c := evidence.Probed(s.API, spec, probe)
		return withResult(s, Cause{
			Summary: fmt.Sprintf("the kubelet kills container %s (%s), as it fails its %s probe (%s)", s.Container, restartsOf(s), kind, probeTitle(c)),
			Advice:  "correct the probe, or have it allow more time if the program is only slow; to see it",
			Command: showSpec(s, s.Container, kind+"Probe"),
			Evidence: append(kubeletSays(s, reason), Fact{Text: fmt.Sprintf("its last run ended with %d after %s; the probe allows %d failures, %s apart",
				exit.ExitCode, safetext.Duration(ranFor(s)), probe.FailureThreshold, safetext.Duration(seconds(probe.PeriodSeconds)))}),
		}, c, kind), true
	}
	return Cause{}, false
}

// killedBy reports whether the container's last run ended for that probe. The kubelet's event says so. Without that, the
// run must have been ended from outside just as the probe had used up its tries.
func killedBy(s evidence.Snapshot, kind string, p *corev1.Probe) bool {
	exit := lastExit(s)
	// The kubelet holds back an event that has come often. That of an earlier run then stands for one that ended as if told to.
	obeyed := slices.Contains([]int32{0, exitKilled, exitTerminated}, exit.ExitCode)
	if e, told := s.Event("Killing"); told && (!e.Last.Before(exit.StartedAt.Time) || obeyed && exit.StartedAt.Sub(e.Last) < longestBackOff) {
		return strings.Contains(e.Error, "failed "+kind+" probe")
	}
	_, id, _ := strings.Cut(exit.ContainerID, "://")
	neverReady := kind == "startup" && !evidence.Condition(s.API, corev1.ContainersReady).LastTransitionTime.After(exit.StartedAt.Time)
	stopped := slices.Contains(s.Stopped, id) || exit.ExitCode == exitKilled || exit.ExitCode == exitTerminated || exit.ExitCode == 0 && neverReady
	// The API has whole seconds, and the first try comes at any time within a period.
	earliest := seconds(p.InitialDelaySeconds) + time.Duration(p.FailureThreshold-1)*seconds(p.PeriodSeconds) - time.Second
	latest := earliest + 2*seconds(p.PeriodSeconds) + time.Duration(p.FailureThreshold)*seconds(p.TimeoutSeconds) + ProvenWithin
	if exit.ExitCode == exitKilled {
		latest += time.Duration(*cmp.Or(p.TerminationGracePeriodSeconds, s.API.Spec.TerminationGracePeriodSeconds, new(int64))) * time.Second
	}
	return stopped && ranFor(s) >= max(earliest, 1) && ranFor(s) <= latest
}

func restartsOf(s evidence.Snapshot) string {
	return english.Plural(int(evidence.StatusOf(s.API, s.Container).RestartCount), "restart", "")
}

// backingOff reports whether the kubelet is waiting to restart the step's container, and under which reason. For a pod in
// no step, it reports whether the container is yet to show that this run fares better than its last.
func backingOff(s evidence.Snapshot) (string, bool) {
	status := evidence.StatusOf(s.API, s.Container)
	if running, last := status.State.Running, status.LastTerminationState.Terminated; s.Step == "" && running != nil && last != nil {
		// After twice its longest back-off the kubelet forgets the restarts. Unknown is for a container that was lost, as in a reboot.
		patience := min(2*ranFor(s)+ProvenWithin, 2*evidence.BackOff)
		return "running again", s.Node.Now.Sub(running.StartedAt.Time) < patience && !strings.HasSuffix(last.Reason, "Unknown") && last.Reason != "StartError"
	}
	if s.API == nil || s.Step != step.KubeletWait || s.Deleting {
		return "", false
	}
	reason, ok := waitingFor(s, "CrashLoopBackOff", "RunContainerError", "PostStartHookError")
	// Between syncs the kubelet leaves the status at the exit itself.
	if exit := status.State.Terminated; !ok && (exit == nil || status.RestartCount == 0 || !evidence.Restarts(s.API, s.Container, cmp.Or(exit.ExitCode, exitKilled))) {
		return "", false
	}
	exit := lastExit(s)
	return cmp.Or(reason, exit.Reason), exit.FinishedAt.IsZero() || s.Node.Now.Sub(exit.FinishedAt.Time) <= longestBackOff
}

// lastExit is how, by the API, the step's container last ended; zero if it has not.
func lastExit(s evidence.Snapshot) corev1.ContainerStateTerminated {
	status := evidence.StatusOf(s.API, s.Container)
	return *cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated, &corev1.ContainerStateTerminated{})
}

// startError is the crash loop of a container that never ran, and so has no log.
func startError(s evidence.Snapshot) (Cause, bool) {
	cause := Cause{
		Summary: fmt.Sprintf("container %s cannot be started, and the kubelet is backing off", s.Container),
		Advice:  "check the container's command and mounts" + inEvents(s),
		Command: podEvents(s),
	}
	if f := s.Failure; f.Step == step.StartContainer && f.Outcome == step.Error {
		cause.Evidence = []Fact{failureFact(s)}
		return withError(s, cause, f.Error), true
	}
	cause.Evidence = kubeletSays(s, "StartError")
	return withError(s, cause, ""), lastExit(s).Reason == "StartError"
}

// proveEvicted explains a pod that Kubernetes itself has ended, or has not let start.
func proveEvicted(s evidence.Snapshot) (Cause, bool) {
	if s.Step != "" || s.API == nil || s.API.Status.Phase != corev1.PodFailed {
		return Cause{}, false
	}
	status, disrupted := s.API.Status, evidence.Condition(s.API, corev1.DisruptionTarget)
	cause := Cause{
		Summary:  "the kubelet refused the pod",
		Advice:   "only a new pod runs again; for that, leave the choice of a node to the scheduler, or ask for less. To see the requests",
		Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.spec.containers[*].resources}{.spec.volumes[*].emptyDir}"),
		Evidence: []Fact{{Text: "the pod has failed with the reason " + cmp.Or(status.Reason, disrupted.Reason)}},
	}
	switch {
	case status.Reason == "Evicted":
		cause.Summary, cause.Since = "the pod was evicted", disrupted.LastTransitionTime.Time
		cause.Advice = "only a new pod runs again; keep that within what the reason names, or raise that request or limit. To see them"
	case disrupted.Status == corev1.ConditionTrue:
		cause.Summary, cause.Since = "the pod was evicted", disrupted.LastTransitionTime.Time
		cause.Advice, cause.Command = "only a new pod runs again; the pod did nothing wrong, and its events say who ended it", podEvents(s)
		if status.Reason == "Preempting" || disrupted.Reason == corev1.PodReasonPreemptionByScheduler {
			cause.Summary, cause.Advice = "the pod was preempted", "only a new pod runs again; give that a higher PriorityClass, or the cluster more room. To see what took its place"
		}
	case status.Reason == "" || status.Reason == "DeadlineExceeded":
		return Cause{}, false
	}
	cause.Summary = strings.TrimRight(cause.Summary+": "+cmp.Or(status.Message, status.Reason, disrupted.Reason), ":. ")
	return cause, true
}

// proveSidecarRunning explains a pod that is meant to end, and of whose containers only some have.
func proveSidecarRunning(s evidence.Snapshot) (Cause, bool) {
	if s.Step != "" || s.API == nil || s.API.Spec.RestartPolicy == corev1.RestartPolicyAlways {
		return Cause{}, false
	}
	cause := Cause{WaitsFor: "a container to end"}
	var ended, running []string
	for _, c := range s.API.Status.ContainerStatuses {
		if exit := c.State.Terminated; exit != nil && exit.ExitCode == 0 && !evidence.Restarts(s.API, c.Name, 0) {
			ended, cause.Since = append(ended, c.Name), exit.FinishedAt.Time
		} else if c.State.Running != nil {
			running = append(running, c.Name)
		}
	}
	if len(ended) == 0 || len(running) == 0 {
		return Cause{}, false
	}
	cause.Summary = fmt.Sprintf("%s ended with success, but the pod runs on for %s", listOf("container", ended), listOf("container", running))
	cause.Advice = "if that only serves the others, move it to initContainers with restartPolicy: Always, and the kubelet stops it; to see whether it is at work"
	cause.Command = kubectl(s, "logs", s.Pod.Name, "-c", running[0])
	cause.Evidence = []Fact{{Text: "a pod ends only when all its containers have, and its Job waits for that"}}
	return cause, true
}

// proveContainerFailed explains a pod of which a container has ended for good. In a wait, that is one which the kubelet has
// stopped and not marked as Failed: it takes a kill for memory for a failure, while the phase goes by the exit code alone.
func proveContainerFailed(s evidence.Snapshot) (Cause, bool) {
	if s.Deleting || s.API == nil || s.Step != "" && (s.Step != step.KubeletWait || s.InRuntime().Alive()) {
		return Cause{}, false
	}
	if s.API.Status.Reason == "DeadlineExceeded" {
		return Cause{Summary: "the kubelet ended the pod at its activeDeadlineSeconds", Advice: "raise that deadline, or see what took so long",
			Command: kubectl(s, "logs", s.Pod.Name, "--all-containers"), Evidence: []Fact{{Text: "the pod has failed with the reason DeadlineExceeded"}}}, true
	}
	for _, c := range s.Specs() {
		s.Container = c.Name
		exit := evidence.StatusOf(s.API, c.Name).State.Terminated
		// The kubelet makes up an exit for a container that it has lost track of, and itself kills a sidecar.
		if exit == nil || exit.ExitCode == 0 && !oomKilled(s) || exit.Reason == "ContainerStatusUnknown" ||
			evidence.Restarts(s.API, c.Name, cmp.Or(exit.ExitCode, exitKilled)) {
			continue
		}
		cause := Cause{
			Advice:   "only a new pod runs it again, which a Job makes by itself; first see why the container ended",
			Command:  kubectl(s, "logs", s.Pod.Name, "-c", c.Name),
			Evidence: []Fact{{Text: fmt.Sprintf("the pod's status has container %s as ended, with exit code %d", c.Name, exit.ExitCode)}},
		}
		how := fmt.Sprintf("exited with %d", exit.ExitCode)
		if oomKilled(s) {
			how = "was " + cause.noteOOMKill(s)
		}
		cause.Summary = fmt.Sprintf("container %s %s, and is not run again under restartPolicy Never", c.Name, how)
		if cause.Container, cause.Since = c.Name, exit.FinishedAt.Time; exit.Reason == "StartError" {
			return withError(s, cause, ""), true
		}
		return cause.withOutput(s), true
	}
	return Cause{}, false
}

package diagnose

import (
	"cmp"
	"fmt"
	"time"

	"github.com/dustin/go-humanize/english"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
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
		Summary: fmt.Sprintf("container %s keeps exiting (exit code %d, %s), and the kubelet is backing off",
			s.Container, exit.ExitCode, restarts),
		Advice:   "see why it exits",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.Container, "--previous"),
		Evidence: kubeletSays(s, reason),
	}
	if oomKilled(s) {
		how := cause.noteOOMKill(s)
		cause.Summary = fmt.Sprintf("container %s was %s (%s), and the kubelet is backing off", s.Container, how, restarts)
	}
	return cause.withOutput(s), true
}

func restartsOf(s evidence.Snapshot) string {
	return english.Plural(int(evidence.StatusOf(s.API, s.Container).RestartCount), "restart", "")
}

// backingOff reports whether the kubelet is waiting to restart the step's container, and under which reason.
func backingOff(s evidence.Snapshot) (string, bool) {
	if s.API == nil || s.Step != step.KubeletWait || s.Deleting {
		return "", false
	}
	status := evidence.StatusOf(s.API, s.Container)
	reason, ok := waitingFor(s, "CrashLoopBackOff", "RunContainerError", "PostStartHookError")
	// Between syncs the kubelet leaves the status at the exit itself.
	if !ok && (status.State.Terminated == nil || status.RestartCount == 0) {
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

// proveContainerFailed explains a pod that the kubelet has stopped for good because a container failed, and has not
// marked as Failed. The kubelet takes a kill for memory for a failure, while the pod's phase goes by the exit code alone.
func proveContainerFailed(s evidence.Snapshot) (Cause, bool) {
	if s.Step != step.KubeletWait || s.Deleting || s.API == nil || s.API.Spec.RestartPolicy != corev1.RestartPolicyNever || s.InRuntime().Alive() {
		return Cause{}, false
	}
	for _, c := range s.Specs() {
		s.Container = c.Name
		exit := evidence.StatusOf(s.API, c.Name).State.Terminated
		// The kubelet makes up an exit for a container that it has lost track of, and itself kills a sidecar.
		if exit == nil || exit.ExitCode == 0 && !oomKilled(s) || exit.Reason == "ContainerStatusUnknown" || evidence.Sidecar(&c) {
			continue
		}
		cause := Cause{
			Advice:   "the pod has to be made anew; first see why the container ended",
			Command:  kubectl(s, "logs", s.Pod.Name, "-c", c.Name),
			Evidence: []Fact{{Text: fmt.Sprintf("the pod's status has container %s as ended, with exit code %d", c.Name, exit.ExitCode)}},
		}
		how := fmt.Sprintf("exited with %d", exit.ExitCode)
		if oomKilled(s) {
			how = "was " + cause.noteOOMKill(s)
		}
		cause.Summary = fmt.Sprintf("container %s %s, and is not run again under restartPolicy Never", c.Name, how)
		return cause.withOutput(s), true
	}
	return Cause{}, false
}

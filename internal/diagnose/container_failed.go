package diagnose

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

var containerFailed = Kind{Code: "container-failed", Traits: Workload, Prove: proveContainerFailed}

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
		return cause, true
	}
	return Cause{}, false
}

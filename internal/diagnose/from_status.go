package diagnose

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// ExplainAtRest says what is wrong with a pod that is in no step, as it runs or has ended. The cause is Benign while the
// pod is within the time that its probes allow.
func ExplainAtRest(s evidence.Snapshot) (Cause, bool) {
	if s.Step != "" || s.API == nil || s.Deleting || s.Node.APIStale {
		return Cause{}, false
	}
	cause, ok := firstProven(only("evicted", "container-failed"), s)
	for _, c := range s.Specs() {
		if s.Container = c.Name; !ok {
			cause, ok = firstProven(only("limit-too-low", "liveness-failed", "crash-loop"), s)
			cause.Container = c.Name
		}
	}
	if !ok {
		cause, ok = firstProven(only("sidecar-running", "not-ready"), s)
	}
	cause.Traits |= Silent
	return cause.sanitize(), ok
}

// FromStatus returns a cause that the API server proves by itself, for those who cannot see the pod's node. It makes the
// evidence that the node would have, and tries the same rules. The pod must be trimmed as the observer's is.
func FromStatus(pod *corev1.Pod, events []evidence.Event, now time.Time) (Cause, bool) {
	cause, ok := fromStatus(pod, events, now)
	// A program may fail once or twice only because what it needs is still starting.
	if cause.Is(Silent) && !cause.Is(Benign) && evidence.StatusOf(pod, cause.Container).RestartCount >= evidence.LoopsAfter {
		cause.Traits |= Lasting
	}
	return cause, ok
}

func fromStatus(pod *corev1.Pod, events []evidence.Event, now time.Time) (Cause, bool) {
	ref := evidence.PodRef{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
	held := &evidence.RuntimePod{}
	for _, c := range evidence.Containers(pod) {
		state := map[bool]evidence.ContainerState{true: evidence.Running}[evidence.StatusOf(pod, c.Name).State.Running != nil]
		held.Containers = append(held.Containers, evidence.Container{ID: c.Name, Name: c.Name, State: state})
	}
	s := evidence.Snapshot{
		Subject: evidence.Subject{Pod: ref, API: pod, Step: step.KubeletWait, Deleting: pod.DeletionTimestamp != nil}, Events: events,
		Node: &evidence.Node{Now: now, Runtime: evidence.Runtime{Pods: map[string]*evidence.RuntimePod{ref.UID: held}}},
	}
	if cause, ok := firstProven(only("finalizer"), s); ok {
		cause.Evidence = nil // it speaks of the runtime
		return cause.sanitize(), evidence.Finished(pod) || pod.Spec.NodeName == ""
	}
	for _, c := range s.Specs() {
		if cause, ok := fromContainer(s, c); ok {
			cause.Container = c.Name
			return cause.sanitize(), true
		}
	}
	if cause, ok := fromLastEvent(s); ok || s.Deleting {
		return cause.sanitize(), ok
	}
	s.Step = ""
	cause, ok := ExplainAtRest(s)
	return cause, ok && (pod.Status.Phase != corev1.PodPending || cause.Code != "not-ready")
}

func fromContainer(s evidence.Snapshot, c corev1.Container) (Cause, bool) {
	s.Container, s.Image = c.Name, c.Image
	switch state := evidence.StatusOf(s.API, c.Name).State; {
	case s.Deleting || evidence.Finished(s.API):
		return Cause{}, false
	case state.Running != nil && evidence.IsInit(s.API, c.Name) && !evidence.Sidecar(&c):
		s.Step = ""
		if _, restarted := backingOff(s); !restarted {
			s.Step = step.InitContainer
		}
		return firstProven(only("crash-loop", "init-running"), s)
	case state.Terminated == nil && state.Waiting == nil,
		state.Terminated != nil && state.Terminated.ExitCode == 0 && !evidence.Restarts(s.API, c.Name, 0):
		return Cause{}, false // it runs, or has done its work
	}
	// The status names the hook only until the kubelet's next sync. From then on, the event of that run is the witness.
	hook, failed := s.Event("FailedPostStartHook")
	switch reason := s.WaitingReason(); {
	case reason == "PostStartHookError":
		s.Failure = evidence.Failure{Step: step.PostStartHook, Outcome: step.Error, At: s.Node.Now}
	case (reason == "" || reason == "CrashLoopBackOff") && failed && !hook.Last.Before(lastExit(s).StartedAt.Time):
		s.Failure = evidence.Failure{Step: step.PostStartHook, Outcome: step.Error, At: hook.Last}
	}
	cause, ok := firstProven(only("hook-failed", "pull-failed", "container-config-error", "liveness-failed", "crash-loop"), s)
	if cause.Code == "hook-failed" && failed {
		cause.Evidence = []Fact{{Text: "the kubelet has an event FailedPostStartHook for the last run of container " + c.Name}}
	}
	return cause, ok
}

// failedSteps has the step whose failure the kubelet reports under each reason.
var failedSteps = map[string]step.Name{
	"FailedMount": step.VolumeSetup, "FailedMapVolume": step.VolumeSetup, "FailedAttachVolume": step.VolumeSetup, "NetworkNotReady": step.KubeletWait,
	"FailedCreatePodSandBox": step.RunPodSandbox, "Failed": step.CreateContainer, "FailedKillPod": step.StopPodSandbox,
}

// fromLastEvent explains a pod whose latest event is a failure. Any other event would show that it has got further.
func fromLastEvent(s evidence.Snapshot) (Cause, bool) {
	if len(s.Events) == 0 || evidence.Finished(s.API) {
		return Cause{}, false
	}
	e := s.Events[len(s.Events)-1]
	failed := failedSteps[e.Reason]
	// The kubelet repeats a warning that has come often only every five minutes.
	if s.Container = e.Container; failed == "" || s.Node.Now.Sub(e.Last) > longestBackOff || s.Deleting != failed.Is(step.Stops) ||
		!s.Deleting && s.InRuntime().Alive() && e.Container == "" || failed == step.CreateContainer && s.WaitingReason() != "CreateContainerError" {
		return Cause{}, false
	}
	switch s.Quotes = []evidence.Quote{e.Quote}; failed {
	case step.KubeletWait:
		s.Node.Runtime.NetworkNotReady = e.Text
	case step.VolumeSetup:
		v := evidence.Volume{Name: cmp.Or(e.Volume, "of the pod"), CSI: evidence.CSIVolume{Driver: "unknown"}}
		if i := slices.IndexFunc(s.API.Spec.Volumes, func(spec corev1.Volume) bool { return spec.Name == v.Name }); i >= 0 {
			v, _ = evidence.VolumeOf(s.API, &s.API.Spec.Volumes[i])
		}
		s.Volumes.Unready, s.Claims = []evidence.Volume{v}, map[string]evidence.PersistentVolume{v.Name: {Name: v.Name, Unattached: e.Reason == "FailedAttachVolume"}}
	default:
		s.Failure, s.LastError = evidence.Failure{Step: failed, Outcome: step.Error, Error: e.Error, At: s.Node.Now}, e.Error
		for _, earlier := range s.Events {
			if earlier.Reason == e.Reason {
				s.Repeats += earlier.Count
			}
		}
	}
	cause, ok := firstProven(only("network-not-ready", "volume-not-attached", "volume-not-ready", "retry-loop", "step-failed"), s)
	cause.Evidence, cause.Quotes = nil, s.Quotes // the rule's own speaks of the node
	return cause, ok
}

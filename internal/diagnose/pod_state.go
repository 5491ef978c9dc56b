package diagnose

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// proveInitRunning explains a pod that waits for one of its own init containers.
func proveInitRunning(s evidence.Snapshot) (Cause, bool) {
	c, ok := s.InRuntime().Latest(s.Container)
	if s.Step != step.InitContainer || !ok || c.State != evidence.Running {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("init container %s has not exited", s.Container),
		Advice:   "see what it waits for",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.Container),
		Evidence: []Fact{{Text: fmt.Sprintf("the runtime has %s as running, and the later containers wait for it", s.Container)}},
	}
	if evidence.Sidecar(new(evidence.SpecOf(s.API, s.Container))) {
		cause.Summary = fmt.Sprintf("sidecar %s has not passed its startup probe", s.Container)
	}
	var path waitfor.Path
	if i := slices.IndexFunc(s.Host.Processes, func(p evidence.Process) bool { return p.Main && p.ContainerID == c.ID }); i >= 0 {
		path = pathFrom(s, s.Host.Processes[i])
	}
	cause.Summary += itsCondition(s, path)
	return cause.withOutput(s).ofWorkload(s, path), true
}

// sandboxPatience is more than the kubelet needs to notice a dead sandbox and act on it.
const sandboxPatience = 2500 * time.Millisecond

// proveSandboxNotRetried explains a pod whose sandbox is dead while the kubelet neither makes another nor fails the pod.
// Under restartPolicy Never it makes none once a container exists, even one that never ran.
func proveSandboxNotRetried(s evidence.Snapshot) (Cause, bool) {
	pod := s.InRuntime()
	if s.Step != step.KubeletWait || s.Deleting || s.API == nil || s.API.Status.Phase != corev1.PodPending ||
		s.Node.APIStale || !s.Node.ListedAnew() || len(pod.Sandboxes) == 0 || pod.Alive() || s.Age() < max(sandboxPatience, s.Granted) {
		return Cause{}, false
	}
	if syncing(s) {
		return Cause{}, false // it may be about to make one
	}
	never := s.API.Spec.RestartPolicy == corev1.RestartPolicyNever
	// A pod whose containers have all run is about to be marked finished, and one that may restart gets a new sandbox
	// unless the relay shows that the kubelet asks for none.
	allRan := !slices.ContainsFunc(s.API.Spec.Containers, func(spec corev1.Container) bool {
		c, ok := pod.Latest(spec.Name)
		return !ok || c.State == evidence.Created
	})
	if allRan && s.Age() < evidence.StatusLag || !never && (s.MayHide(step.RunPodSandbox) || s.Age() < evidence.StatusLag) {
		return Cause{}, false
	}

	cause := Cause{
		Summary:  "the pod's sandbox is dead and the kubelet is making no new one",
		Advice:   "delete the pod; its controller makes it anew, but a pod with none is lost, so save its manifest first",
		Command:  kubectl(s, "delete", "pod", s.Pod.Name, "--wait=false"),
		Evidence: []Fact{{Text: fmt.Sprintf("sandbox %.12s is not ready, and the API has the pod as Pending", pod.Sandboxes[len(pod.Sandboxes)-1].ID)}},
	}
	if never {
		cause.Summary += ", as its restartPolicy is Never"
		cause.Advice += "; with restartPolicy OnFailure the kubelet would have retried"
	}
	if s.LastError != "" {
		cause.Summary += "; the last error was: " + quoteForPod(s.LastError)
		cause.Evidence = append(cause.Evidence, attempts(s)...)
	}
	return cause, true
}

// finalizerControllers has those that remove Kubernetes' own finalizers of a pod.
var finalizerControllers = map[string]string{
	"foregroundDeletion": "the garbage collector", "orphan": "the garbage collector", "batch.kubernetes.io/job-tracking": "the Job controller",
}

// proveFinalizer explains a deleted pod that the kubelet is through with.
func proveFinalizer(s evidence.Snapshot) (Cause, bool) {
	if s.Step != step.KubeletWait || s.API == nil || s.Node.APIStale || !evidence.HeldByFinalizer(s.API) || s.InRuntime().Alive() ||
		slices.ContainsFunc(s.Volumes.Unreleased, func(v evidence.Volume) bool { return v.State == evidence.VolumeMounted }) {
		return Cause{}, false
	}
	held, advice := listOf("finalizer", s.API.Finalizers), "check the finalizer's controller, and remove the finalizer if that is gone for good"
	if controller := finalizerControllers[s.API.Finalizers[0]]; controller != "" {
		advice = "ask the cluster's operator why " + controller + " in kube-controller-manager does not remove it; a webhook may refuse the pod's update"
	}
	return Cause{
		Summary:  fmt.Sprintf("nothing of the pod is left on the node; it is held by %s", held),
		WaitsFor: "a finalizer",
		Advice:   advice + "; to see it",
		Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.metadata.finalizers}"),
		Evidence: []Fact{{Text: "the pod's grace period is over, and the runtime has no running sandbox or container of it"}},
	}, true
}

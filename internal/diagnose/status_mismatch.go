package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// proveStatusMismatch explains a pod of which the API server and the runtime tell different stories.
func proveStatusMismatch(s evidence.Snapshot) (Cause, bool) {
	cause, found := findMismatch(s)
	cause.adviseOperator(s, cause.OperatorAdvice, evidence.KubeletLog)
	return cause, found
}

func findMismatch(s evidence.Snapshot) (Cause, bool) {
	pod := s.InRuntime()
	if s.Step != step.KubeletWait || s.API == nil || s.Deleting || s.Node.APIStale || !s.Node.ListedAnew() {
		return Cause{}, false
	}
	// The kubelet writes no status in the middle of a sync. Where its calls are hidden, only its worker shows that it is in none.
	worker, seen := podWorker(s)
	if seen && !worker.Idle() || !seen && !s.NoCall() {
		return Cause{}, false
	}
	// Lag is ruled out by having watched the disagreement for long enough. If its start was missed, the age of a
	// container that the API does not show yet does as well.
	watched := s.Age() >= max(evidence.StatusLag, s.Granted)
	old := s.Granted < evidence.BackOff && len(pod.Containers) > 0 && s.Node.Now.Sub(pod.Containers[len(pod.Containers)-1].Created) >= evidence.StatusLag

	var running []string
	for _, spec := range s.API.Spec.Containers {
		if c, ok := pod.Latest(spec.Name); ok && c.State == evidence.Running {
			running = append(running, spec.Name)
		}
	}
	if evidence.Initializing(s.API) && len(running) > 0 && (watched || old) {
		return stillInInit(s, running), true
	}
	if s.Container != "" {
		return Cause{}, false // the kubelet is yet to start that one, and writes no status until it has
	}
	for _, spec := range s.Specs() {
		api := evidence.StatusOf(s.API, spec.Name).State
		c, _ := pod.Latest(spec.Name)
		switch {
		case c.State == evidence.Running && api.Running == nil && (watched || old && s.StartUnknown):
			return mismatch(fmt.Sprintf("container %s is %s", spec.Name, apiState(api)), "it is running"), true
		case api.Running != nil && c.State != evidence.Running && watched:
			return mismatch(fmt.Sprintf("container %s is running", spec.Name), "it is "+cmp.Or(string(c.State), "gone")), true
		}
	}
	return Cause{}, false
}

func stillInInit(s evidence.Snapshot, running []string) Cause {
	cause := mismatch("the pod is still in Init", listOf("container", running)+english.PluralWord(len(running), " is running", " are running"))
	for _, init := range s.API.Spec.InitContainers {
		if _, ok := s.InRuntime().Latest(init.Name); ok || evidence.StatusOf(s.API, init.Name).State.Terminated != nil {
			continue
		}
		text := "init container " + init.Name + cmp.Or(when(slices.Contains(s.Vanished, init.Name), " vanished from the runtime without the kubelet removing it"), " is gone from the runtime")
		cause.Summary += "; " + text
		cause.Evidence = append(cause.Evidence, Fact{Text: text})
		cause.OperatorAdvice = "delete the pod, or restart the kubelet; and stop whatever removes exited containers on this node"
		break
	}
	return cause
}

func mismatch(api, runtime string) Cause {
	return Cause{
		Summary:        fmt.Sprintf("the API says that %s, but the runtime says that %s", api, runtime),
		Advice:         "delete the pod so that it is made anew, or ask the node's operator to look at the kubelet",
		OperatorAdvice: "restarting the kubelet makes it look afresh",
		Evidence:       []Fact{{Text: "API server: " + api}, {Text: "runtime: " + runtime}},
	}
}

func apiState(state corev1.ContainerState) string {
	switch {
	case state.Terminated != nil:
		return "terminated"
	case state.Waiting != nil:
		return withDetail("waiting", state.Waiting.Reason)
	}
	return "not started"
}

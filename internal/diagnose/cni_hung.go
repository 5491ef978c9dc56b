package diagnose

import (
	"cmp"
	"fmt"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// proveCNIHung explains a sandbox that waits for its network. The runtime reads a plugin's output to the end, so a child
// that outlives the plugin holds up the call just as well, even after the call was cancelled.
func proveCNIHung(s evidence.Snapshot) (Cause, bool) {
	if !s.MayBeIn(step.RunPodSandbox, step.StopPodSandbox, step.RemovePodSandbox) {
		return Cause{}, false
	}
	for tree := range s.Host.Heads(evidence.AsCNIPlugin) {
		head := tree[0]
		if !standsStill(s, tree...) {
			continue
		}
		path := pathFrom(s, head)
		cause := Cause{
			Summary: fmt.Sprintf("CNI plugin %s (%s) %s", head.Name, head.Verb, waitOf(s, path)),
			Advice:  "ask the node's operator to check the network plugin; the pod's spec is not at fault",
			Culprit: "cni:" + cmp.Or(head.Plugin, head.Name),
			Step:    step.RunPodSandbox,
			Since:   head.Started,
		}
		cause.OperatorAdvice, cause.Command = endIt(path, true)
		// A DEL also cleans up after a failed ADD, within RunPodSandbox.
		if head.Verb == "DEL" && (s.Deleting || len(s.InRuntime().Sandboxes) > 0) {
			cause.Step = step.StopPodSandbox
		}
		if head.Orphan {
			plugin := "a CNI plugin"
			if head.Plugin != "" {
				plugin = "CNI plugin " + head.Plugin
			}
			cause.Summary = fmt.Sprintf("%s, left behind by %s (%s), %s", head.Name, plugin, head.Verb, waitOf(s, path))
			cause.Evidence = append(cause.Evidence, Fact{
				Text: fmt.Sprintf("the plugin is gone, but the runtime still reads the output of %s", head.Ref()),
				PID:  head.PID,
			})
		}
		return cause.along(s, path), true
	}
	return Cause{}, false
}

// endIt is the advice for a program that waits for nobody who is known. retried says whether the kubelet tries again if
// the call fails.
func endIt(path waitfor.Path, retried bool) (advice, cmd string) {
	then := "the call fails and the kubelet tries again"
	if !retried {
		then = "the container fails for good, as its restartPolicy is Never"
	}
	return fmt.Sprintf("find out what process %d waits for; if you end it, %s", lastPID(path), then), showPIDs(pidsOn(path)...)
}

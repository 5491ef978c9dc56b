package diagnose

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// criO is the name that CRI-O gives in its Version reply.
const criO = "cri-o"

// proveOCIRuntimeHung explains a call that waits for runc, for a stand-in, or for an OCI hook that one of them runs.
func proveOCIRuntimeHung(s evidence.Snapshot) (Cause, bool) {
	if !needsRuntime(s) {
		return Cause{}, false
	}
	for tree := range s.Host.Heads(evidence.AsOCIRuntime) {
		head := tree[0]
		if !standsStill(s, tree...) || !waitsForOCI(s, head) {
			continue
		}
		path, name := pathFrom(s, head), head.Name
		if head.Verb != "" {
			name += " (" + head.Verb + ")"
		}
		at := ociStep(s, head)
		final := at == step.StartContainer && s.API != nil && s.API.Spec.RestartPolicy == corev1.RestartPolicyNever
		advice, cmd := endIt(path, !final)
		return Cause{
			Summary:        fmt.Sprintf("OCI runtime %s %s", name, waitOf(s, path)),
			Advice:         "ask the node's operator to check the OCI runtime and its hooks",
			OperatorAdvice: advice,
			Command:        cmd,
			Culprit:        "oci:" + head.Name + ">" + path.End().Name,
			Step:           at,
			Since:          head.Started,
		}.along(s, path), true
	}
	return Cause{}, false
}

func waitsForOCI(s evidence.Snapshot, p evidence.Process) bool {
	if p.Verb == "" {
		// A wrapper that replaced itself looks like a daemon that a hook left behind, but for when it began.
		return !s.Call.IsZero() && p.Started.After(s.Since) && (s.Step == step.RunPodSandbox || s.Step == step.StartContainer)
	}
	blocksShim := slices.ContainsFunc(s.Host.Shims, func(shim evidence.Shim) bool {
		return shim.Runs.PID == p.PID && shim.Unanswered == "Connect" && shim.Silent >= hangsAfter
	})
	return blocksShim || s.MayBeIn(step.KubeletWait) || s.Concerns(p.ContainerID) || s.ContainerName(p.ContainerID) == ""
}

func ociStep(s evidence.Snapshot, p evidence.Process) step.Name {
	switch p.Verb {
	case "create", "start":
		for _, sandbox := range s.InRuntime().Sandboxes {
			if sandbox.Ready && sandbox.ID != p.ContainerID {
				if p.Verb == "create" && s.Node.Runtime.Name == criO {
					return step.CreateContainer
				}
				return step.StartContainer // containerd runs both verbs in this call
			}
		}
		return step.RunPodSandbox
	case "kill", "delete":
		return stopStep(s, p)
	}
	return ""
}

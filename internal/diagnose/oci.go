package diagnose

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/step"
)

// ociRuntimeHung explains a call that waits for runc, for a stand-in, or for an OCI hook that one of them runs.
func ociRuntimeHung(s Snapshot) (Cause, bool) {
	if !s.needsRuntime() {
		return Cause{}, false
	}
	for tree := range s.Host.heads(AsOCIRuntime) {
		head := tree[0]
		if !s.lasted(head) || !s.waitsForOCI(head) {
			continue
		}
		c, name := chainOf(tree), head.Name
		if head.Verb != "" {
			name += " (" + head.Verb + ")"
		}
		at := s.ociStep(head)
		final := at == step.StartContainer && s.API != nil && s.API.Spec.RestartPolicy == corev1.RestartPolicyNever
		return Cause{
			Code:           OCIRuntimeHung,
			Summary:        fmt.Sprintf("OCI runtime %s %s", name, c.plight()),
			Advice:         "ask the node's operator to check the OCI runtime and its hooks",
			OperatorAdvice: c.advice(!final),
			Evidence:       c.evidence(s),
			Culprit:        c.culprit("oci:" + head.Name + ">" + c.last().Name),
			Step:           at,
			Since:          head.Started,
		}, true
	}
	return Cause{}, false
}

func (s Snapshot) waitsForOCI(p Process) bool {
	if p.Verb == "" {
		// A wrapper that replaced itself looks like a daemon that a hook left behind, but for when it began.
		return !s.Call.IsZero() && p.Started.After(s.Since) && (s.Step == step.RunPodSandbox || s.Step == step.StartContainer)
	}
	blocksShim := slices.ContainsFunc(s.Host.Shims, func(shim Shim) bool {
		return shim.Runs.PID == p.PID && shim.Unanswered == "Connect" && shim.Silent >= hangsAfter
	})
	return blocksShim || s.mayBeIn() || s.concerns(p.ContainerID) || s.containerName(p.ContainerID) == ""
}

func (s Snapshot) ociStep(p Process) step.Name {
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
		return s.stopStep(p)
	}
	return ""
}

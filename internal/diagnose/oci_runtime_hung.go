package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// criO is the name that CRI-O gives in its Version reply.
const criO = "cri-o"

// hungProgram finds a program of that role for which the step waits, and which stands still. The cause has no words for
// the pod's users yet.
func hungProgram(s evidence.Snapshot, role evidence.Role) (cause Cause, head evidence.Process, found bool) {
	for _, tree := range s.Host.Trees(role) {
		at, awaited := processStep(s, tree[0])
		if !awaited || !standsStill(s, tree...) {
			continue
		}
		path, then := pathFrom(s, tree[0]), "the call fails and the kubelet tries again"
		if at == step.StartContainer && s.API != nil && s.API.Spec.RestartPolicy == corev1.RestartPolicyNever {
			then = "the container fails for good, as its restartPolicy is Never"
		}
		return Cause{
			OperatorAdvice: fmt.Sprintf("find out what process %d waits for; if you end it, %s", lastPID(path), then),
			Command:        showPIDs(pidsOn(path)...), Step: at, Since: tree[0].Started,
		}, tree[0], true
	}
	return cause, head, false
}

// proveCNIHung explains a sandbox that waits for its network. The runtime reads a plugin's output to the end, so a child
// that outlives the plugin holds up the call just as well, even after the call was cancelled.
func proveCNIHung(s evidence.Snapshot) (Cause, bool) {
	cause, head, hangs := hungProgram(s, evidence.AsCNIPlugin)
	if !hangs {
		return cause, false
	}
	path := pathFrom(s, head)
	cause.Summary = fmt.Sprintf("CNI plugin %s (%s) %s", head.Name, head.Verb, waitOf(s, path))
	cause.Advice = "ask the node's operator to check the network plugin; the pod's spec is not at fault"
	cause.Culprit, cause.Step = "cni:"+cmp.Or(head.Plugin, head.Name), step.RunPodSandbox
	// A DEL also cleans up after a failed ADD, within RunPodSandbox.
	if head.Verb == "DEL" && (s.Deleting || len(s.InRuntime().Sandboxes) > 0) {
		cause.Step = step.StopPodSandbox
	}
	if head.Orphan {
		cause.Summary = fmt.Sprintf("%s, left behind by CNI plugin %s (%s), %s", head.Name, cmp.Or(head.Plugin, "(name unknown)"), head.Verb, waitOf(s, path))
		cause.Evidence = []Fact{{Text: fmt.Sprintf("the plugin is gone, but the runtime still reads the output of %s", head.Ref()), PID: head.PID}}
	}
	return cause.along(s, path), true
}

// proveOCIRuntimeHung explains a call that waits for runc, for a stand-in, or for an OCI hook that one of them runs.
func proveOCIRuntimeHung(s evidence.Snapshot) (Cause, bool) {
	cause, head, hangs := hungProgram(s, evidence.AsOCIRuntime)
	if !hangs {
		return cause, false
	}
	path := pathFrom(s, head)
	cause.Summary = fmt.Sprintf("OCI runtime %s %s", withDetail(head.Name, head.Verb), waitOf(s, path))
	cause.Advice, cause.Culprit = "ask the node's operator to check the OCI runtime and its hooks", "oci:"+head.Name+">"+path.End().Name
	return cause.along(s, path), true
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

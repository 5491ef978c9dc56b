package host

import (
	"context"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// execOutput lists the pipes that the shims of a pod in a hook have open, less those of each container's main process.
func (ins *inspection) execOutput(ctx context.Context, uid string, members []member) map[string]bool {
	if !slices.ContainsFunc(ins.steps, func(s evidence.Snapshot) bool {
		return s.Pod.UID == uid && (s.Step == step.PostStartHook || s.Step == step.PreStopHook)
	}) {
		return nil
	}
	pipes := map[string]bool{}
	for _, r := range ins.roots[uid] {
		if r.role == evidence.AsShim {
			for _, target := range ins.descriptors(ctx, r.process, maxDaemonDescriptors) {
				pipes[target] = strings.HasPrefix(target, "pipe:")
			}
		}
	}
	for _, m := range members {
		if m.evidence.Head && m.evidence.Main {
			for _, target := range ins.descriptors(ctx, m.process, maxOwnDescriptors) {
				delete(pipes, target)
			}
		}
	}
	return pipes
}

package diagnose

import (
	"fmt"
	"path"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
)

var cgroupFrozen = Kind{Code: "cgroup-frozen", Prove: proveCgroupFrozen}

// proveCgroupFrozen explains a step that waits for a frozen container. A frozen task handles no signal, and under
// cgroup v1 does not even die of SIGKILL.
func proveCgroupFrozen(s evidence.Snapshot) (Cause, bool) {
	for _, p := range s.Host.Processes {
		if p.FrozenBy == "" {
			continue
		}
		var summary string
		switch {
		case p.Role == evidence.InContainer && stopping(s) && concerns(s, p.ContainerID):
			summary = containerOf(s, p) + " is frozen and cannot be stopped"
			if !cgroupV1(p.FrozenBy) {
				summary = containerOf(s, p) + " is frozen and cannot act on SIGTERM"
			}
		case p.Role == evidence.InContainer && awaits(s, p):
			summary = containerOf(s, p) + " is frozen"
		case p.Role == evidence.AsOCIRuntime && needsRuntime(s) && waitsForOCI(s, p):
			summary = "the OCI runtime has entered a frozen cgroup"
		default:
			continue
		}
		// The sandbox freezes along with the containers, but is stopped after them.
		if s.ContainerName(p.ContainerID) == "" && p.Role == evidence.InContainer && hasFrozenContainer(s) {
			continue
		}
		at, _ := processStep(s, p)
		advice, cmd := thaw(p.FrozenBy)
		return Cause{
			Summary:        summary,
			Advice:         "ask the node's operator to thaw the pod's cgroup",
			OperatorAdvice: advice,
			Command:        cmd,
			Evidence:       []Fact{{Text: fmt.Sprintf("%s is frozen by %s", p.Ref(), p.FrozenBy), PID: p.PID, Path: p.FrozenBy}},
			Culprit:        "cgroup:" + p.FrozenBy,
			Step:           at,
		}, true
	}
	return Cause{}, false
}

func hasFrozenContainer(s evidence.Snapshot) bool {
	return slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool {
		return p.Role == evidence.InContainer && p.FrozenBy != "" && s.ContainerName(p.ContainerID) != "" && concerns(s, p.ContainerID)
	})
}

func cgroupV1(control string) bool { return path.Base(control) == "freezer.state" }

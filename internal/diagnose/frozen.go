package diagnose

import (
	"fmt"
	"path"
)

// cgroupFrozen explains a step that waits for a frozen container. A frozen task handles no signal, and under
// cgroup v1 does not even die of SIGKILL.
func cgroupFrozen(s Snapshot) (Cause, bool) {
	for _, p := range s.Host.Processes {
		if p.FrozenBy == "" {
			continue
		}
		var summary string
		switch {
		case p.Role == InContainer && s.stopping() && s.concerns(p.ContainerID):
			summary = s.containerOf(p) + " is frozen and cannot be stopped"
			if !cgroupV1(p.FrozenBy) {
				summary = s.containerOf(p) + " is frozen and cannot act on SIGTERM"
			}
		case p.Role == InContainer && s.awaits(p):
			summary = s.containerOf(p) + " is frozen"
		case p.Role == AsOCIRuntime && s.needsRuntime() && s.waitsForOCI(p):
			summary = "the OCI runtime has entered a frozen cgroup"
		default:
			continue
		}
		// The sandbox freezes along with the containers, but is stopped after them.
		if s.containerName(p.ContainerID) == "" && p.Role == InContainer && s.hasFrozenContainer() {
			continue
		}
		at, _ := s.processStep(p)
		return Cause{
			Code:           CgroupFrozen,
			Summary:        summary,
			Advice:         "ask the node's operator to thaw the pod's cgroup",
			OperatorAdvice: thawAdvice(p.FrozenBy),
			Evidence:       []Fact{{Text: fmt.Sprintf("%s is frozen by %s", p.ref(), p.FrozenBy), PID: p.PID, Path: p.FrozenBy}},
			Culprit:        "cgroup:" + p.FrozenBy,
			Step:           at,
		}, true
	}
	return Cause{}, false
}

func (s Snapshot) hasFrozenContainer() bool {
	for _, p := range s.Host.Processes {
		if p.Role == InContainer && p.FrozenBy != "" && s.containerName(p.ContainerID) != "" && s.concerns(p.ContainerID) {
			return true
		}
	}
	return false
}

func cgroupV1(control string) bool { return path.Base(control) == "freezer.state" }

func thawAdvice(control string) string {
	value := "0"
	if cgroupV1(control) {
		value = "THAWED"
	}
	return "find what froze the cgroup, then write " + value + " to " + control
}

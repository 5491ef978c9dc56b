package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// proveShimUnresponsive explains a call that has to pass through a shim that does not answer. That includes the calls
// for the whole node's statistics, which ask every shim and wait for the last.
func proveShimUnresponsive(s evidence.Snapshot) (Cause, bool) {
	wholeNode := s.Pod == evidence.PodRef{}
	if !needsRuntime(s) || wholeNode && !s.AsksEveryShim() {
		return Cause{}, false
	}
	silent := filter(s.Host.Shims, func(shim evidence.Shim) bool { return unresponsive(s, shim) })
	if len(silent) == 0 {
		return Cause{}, false
	}
	// A shim that is at fault itself comes before one that waits for runc.
	slices.SortStableFunc(silent, func(a, b evidence.Shim) int { return cmp.Compare(min(a.Runs.PID, 1), min(b.Runs.PID, 1)) })
	shim := silent[0]
	p := shim.Process
	whose := "the pod's shim"
	if wholeNode {
		whose = "the shim of pod " + shim.Pod.String()
	}
	cause := Cause{
		Summary:        whose + " does not answer",
		Advice:         "ask the node's operator to resume or end the shim; deleting the pod by force leaves its containers running",
		OperatorAdvice: "save the output of explain --verbose, then end the shim, which kills the pod's containers and loses what they have not saved",
		Command:        fmt.Sprintf("kill -KILL %d", p.PID),
		Culprit:        fmt.Sprintf("shim:%d", p.PID),
	}
	switch {
	case cause.noteHalt(p, whose):
	case slices.ContainsFunc(p.Threads, waitsForDisk):
		// It holds the task's lock while it unmounts the root filesystem, which syncs the disk.
		if _, saturated := proveDiskSaturated(s); saturated {
			return Cause{}, false
		}
		cause.Summary, cause.Advice = whose+" is waiting for the node's disk", "ask the node's operator to find what is loading the disk"
		cause.OperatorAdvice, cause.Command = "ending the shim does not help; see which processes have written most", heavyWriters
	case shim.Runs.PID != 0:
		cause.Summary, cause.OperatorAdvice, cause.Command = whose+" is waiting for "+shim.Runs.Name, "see why", command("crilens", "explain", shim.Pod.String())
	default:
		cause.Traits = Hang
	}
	if cause.Evidence = []Fact{shimFact(shim)}; wholeNode {
		cause.Summary += "; this holds up the statistics of all pods"
		for _, other := range silent[1:] {
			cause.Evidence = append(cause.Evidence, Fact{Text: "the shim of pod " + other.Pod.String() + " does not answer either", PID: other.Process.PID})
		}
	}
	if path := pathFrom(s, p); len(path) > 1 && path[1].To.Kind != waitfor.Process && path[1].To.Kind != waitfor.Cgroup && path.Proven() {
		cause.Summary += itsCondition(s, path)
		cause = cause.along(s, path)
	}
	if s.Stopping() {
		cause.Step = step.StopPodSandbox
		if s.InRuntime().Running() > 0 {
			cause.Step = step.StopContainer
		}
	}
	return cause, true
}

func unresponsive(s evidence.Snapshot, shim evidence.Shim) bool {
	p := shim.Process
	if p.Halted() {
		return true
	}
	if shim.Silent < hangsAfter || p.Runnable() && shim.Silent < starvedFor {
		return false
	}
	// While runc runs, a shim holds the task's lock, which State needs. That of containerd 1.6 also holds its own during
	// a create, and then answers nothing. For the pod that is runc's fault, and statistics need only the shim's lock.
	if s.Pod == (evidence.PodRef{}) {
		return shim.Unanswered != "State"
	}
	return shim.Runs.PID == 0
}

package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

var runtimeStalled = Kind{Code: "runtime-stalled", Traits: WholeNode | StallsNode, Prove: proveRuntimeStalled}

// proveRuntimeStalled explains everything on a node whose runtime does not even list its containers.
func proveRuntimeStalled(s evidence.Snapshot) (Cause, bool) {
	p, silent := s.Node.Host.Runtime, s.Node.Runtime.Silent
	cause := Cause{
		Summary:        "the container runtime does not answer",
		Advice:         "ask the node's operator to look at the runtime",
		OperatorAdvice: "running containers survive a restart of the runtime; first have it dump its goroutines with SIGUSR1, and read its log",
		Command:        runtimeLog(s, ""),
		Culprit:        "runtime",
	}
	halted := cause.noteHalt(p, "the container runtime")
	if !halted && (silent < runtimeSilentFor || p.Runnable() && silent < starvedFor) {
		return Cause{}, false
	}
	if silent > 0 {
		text := "it has not answered a list call for " + safetext.Duration(silent)
		cause.Evidence = append(cause.Evidence, Fact{Text: text, PID: p.PID, Path: s.Node.Runtime.Socket})
	}
	cause.Evidence = append(cause.Evidence, longestBlocked(p)...)
	return cause, true
}

package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The kubelet makes such a node NotReady by itself.
var runtimeDown = Kind{Code: "runtime-down", Traits: WholeNode | NeverStallsNode, Prove: proveRuntimeDown}

// proveRuntimeDown explains everything on a node whose runtime refuses connections.
func proveRuntimeDown(s evidence.Snapshot) (Cause, bool) {
	rt := s.Node.Runtime
	if rt.Down == "" {
		return Cause{}, false
	}
	cause := Cause{
		Summary:        "the container runtime is not running",
		Advice:         "ask the node's operator to start the runtime; containers that were running go on meanwhile",
		OperatorAdvice: "before you start the runtime, read its log to see why it ended",
		Command:        runtimeLog(s, ""),
		Evidence:       []Fact{{Text: rt.Socket + " takes no connections: " + safetext.Message(rt.Down), Path: rt.Socket}},
		Culprit:        "runtime",
	}
	if rt.Refuses {
		cause.Summary, cause.Advice = "the container runtime fails to list its containers", "ask the node's operator to look at the runtime"
		cause.OperatorAdvice = "it may still be starting, or hold more containers than one reply takes; read its log"
		cause.Evidence[0].Text = rt.Socket + " answers: " + safetext.Message(rt.Down)
	}
	return cause, true
}

package diagnose

import (
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

var kubeletStalled = Kind{Code: "kubelet-stalled", Traits: WholeNode | StallsNode, Prove: proveKubeletStalled}

// proveKubeletStalled explains a pod for which nothing is being done, on a node whose kubelet does nothing at all.
func proveKubeletStalled(s evidence.Snapshot) (Cause, bool) {
	node := s.Node
	if !s.Call.IsZero() || s.Step == step.InitContainer {
		return Cause{}, false
	}
	p := node.Host.Kubelet
	cause := Cause{
		Summary:        "the kubelet has stopped calling the runtime",
		Advice:         "ask the node's operator to look at the kubelet",
		OperatorAdvice: "running containers survive a restart of the kubelet; first read its log",
		Command:        kubeletLog(s, ""),
		Culprit:        "kubelet",
	}
	halted := cause.noteHalt(p, "the kubelet")
	// A kubelet that waits for a slow runtime is silent too.
	silent := node.Now.Sub(node.Kubelet.LastRelist)
	if !node.Kubelet.LastRelist.IsZero() && silent >= kubeletSilentFor && node.Runtime.Silent < runtimeSilentFor {
		text := "it last listed the pods " + safetext.Duration(silent) + " ago, which it should do every second"
		cause.Evidence = append(cause.Evidence, Fact{Text: text, PID: p.PID})
	} else if !halted {
		return Cause{}, false
	}
	if node.Kubelet.PID == 0 {
		cause.Evidence = append(cause.Evidence, Fact{Text: "no kubelet process was found"})
	}
	cause.Evidence = append(cause.Evidence, longestBlocked(p)...)
	return cause, true
}

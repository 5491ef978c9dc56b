package diagnose

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The kubelet and the runtime are the two daemons that all pods wait for.
const (
	// A list is answered from memory, in milliseconds.
	runtimeSilentFor = 3 * time.Second
	// A kubelet lists every second.
	kubeletSilentFor = 15 * time.Second
)

// noteHalt rewrites the cause if the process is stopped or frozen, and reports whether it is.
func (c *Cause) noteHalt(p evidence.Process, who string) bool {
	switch {
	case p.Stopped:
		c.Summary = who + " is stopped by a signal or a debugger"
		c.OperatorAdvice, c.Command = resume(p.PID)
		c.Evidence = []Fact{{Text: p.Ref().String() + " is stopped", PID: p.PID}}
	case p.FrozenBy != "":
		c.Summary = who + " is frozen"
		c.OperatorAdvice, c.Command = thaw(p.FrozenBy)
		c.Evidence = []Fact{{Text: p.Ref().String() + " is frozen by " + p.FrozenBy, PID: p.PID, Path: p.FrozenBy}}
	default:
		return false
	}
	return true
}

// longestBlocked shows the thread that has been longest in an uninterruptible sleep, if there is one.
func longestBlocked(p evidence.Process) []Fact {
	blocked := slices.DeleteFunc(slices.Clone(p.Threads), func(t evidence.Thread) bool { return t.State != 'D' || t.Asleep < hangsAfter })
	if len(blocked) == 0 || p.FrozenBy != "" {
		return nil
	}
	t := slices.MaxFunc(blocked, func(a, b evidence.Thread) int { return cmp.Compare(a.Asleep, b.Asleep) })
	return blockedFacts(t, p.Ref())
}

// proveRuntimeDown explains everything on a node whose runtime refuses connections. The kubelet makes such a node NotReady by itself.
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

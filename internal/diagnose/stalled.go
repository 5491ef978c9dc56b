package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/safetext"
	"github.com/crilens/crilens/internal/step"
)

const (
	// A list is answered from memory, in milliseconds.
	runtimeSilentFor = 3 * time.Second
	// A kubelet lists every second.
	kubeletSilentFor = 15 * time.Second
)

// runtimeDown explains everything on a node whose runtime refuses connections.
func runtimeDown(s Snapshot) (Cause, bool) {
	rt := s.Node.Runtime
	if rt.Down == "" {
		return Cause{}, false
	}
	cause := Cause{
		Code:           RuntimeDown,
		Summary:        "the container runtime is not running",
		Advice:         "ask the node's operator to start the runtime; containers that were running go on meanwhile",
		OperatorAdvice: "read the runtime's log to see why it ended, then start it",
		Evidence:       []Fact{{Text: rt.Socket + " takes no connections: " + safetext.Message(rt.Down), Path: rt.Socket}},
		Culprit:        "runtime",
	}
	if rt.Refuses {
		cause.Summary, cause.Advice = "the container runtime fails to list its containers", "ask the node's operator to look at the runtime"
		cause.OperatorAdvice = "read the runtime's log; it may still be starting, or hold more containers than one reply takes"
		cause.Evidence[0].Text = rt.Socket + " answers: " + safetext.Message(rt.Down)
	}
	return cause, true
}

// runtimeStalled explains everything on a node whose runtime does not even list its containers.
func runtimeStalled(s Snapshot) (Cause, bool) {
	p, silent := s.Node.Host.Runtime, s.Node.Runtime.Silent
	cause := Cause{
		Code:           RuntimeStalled,
		Summary:        "the container runtime does not answer",
		Advice:         "ask the node's operator to look at the runtime",
		OperatorAdvice: "have the runtime dump its goroutines with SIGUSR1, then restart it; running containers survive that",
		Culprit:        "runtime",
	}
	halted := cause.noteHalt(p, "the container runtime")
	if !halted && (silent < runtimeSilentFor || p.runnable() && silent < starvedFor) {
		return Cause{}, false
	}
	if silent > 0 {
		text := "it has not answered a list call for " + safetext.Duration(silent)
		cause.Evidence = append(cause.Evidence, Fact{Text: text, PID: p.PID, Path: s.Node.Runtime.Socket})
	}
	cause.Evidence = append(cause.Evidence, p.longestBlocked()...)
	return cause, true
}

// kubeletStalled explains a pod for which nothing is being done, on a node whose kubelet does nothing at all.
func kubeletStalled(s Snapshot) (Cause, bool) {
	node := s.Node
	if !s.Call.IsZero() || s.Step == step.InitContainer {
		return Cause{}, false
	}
	p := node.Host.Kubelet
	cause := Cause{
		Code:           KubeletStalled,
		Summary:        "the kubelet has stopped calling the runtime",
		Advice:         "ask the node's operator to look at the kubelet",
		OperatorAdvice: "read the kubelet's log, then restart it; running containers survive that",
		Culprit:        "kubelet",
	}
	halted := cause.noteHalt(p, "the kubelet")
	// A kubelet that waits for a slow runtime is silent too.
	silent := node.Now.Sub(node.Kubelet.LastRelist)
	if node.Proxied && !node.Kubelet.LastRelist.IsZero() && silent >= kubeletSilentFor && node.Runtime.Silent < runtimeSilentFor {
		text := "it last listed the pods " + safetext.Duration(silent) + " ago, which it should do every second"
		cause.Evidence = append(cause.Evidence, Fact{Text: text, PID: p.PID})
	} else if !halted {
		return Cause{}, false
	}
	if node.Kubelet.PID == 0 {
		cause.Evidence = append(cause.Evidence, Fact{Text: "no kubelet process was found"})
	}
	cause.Evidence = append(cause.Evidence, p.longestBlocked()...)
	return cause, true
}

// noteHalt rewrites the cause if the process is stopped or frozen, and reports whether it is.
func (c *Cause) noteHalt(p Process, who string) bool {
	switch {
	case p.Stopped:
		c.Summary = who + " is stopped by a signal or a debugger"
		c.OperatorAdvice = fmt.Sprintf("find what stopped it, then resume it: kill -CONT %d", p.PID)
		c.Evidence = []Fact{{Text: p.ref().String() + " is stopped", PID: p.PID}}
	case p.FrozenBy != "":
		c.Summary, c.OperatorAdvice = who+" is frozen", thawAdvice(p.FrozenBy)
		c.Evidence = []Fact{{Text: p.ref().String() + " is frozen by " + p.FrozenBy, PID: p.PID, Path: p.FrozenBy}}
	default:
		return false
	}
	return true
}

// longestBlocked shows the thread that has been longest in an uninterruptible sleep, if there is one.
func (p Process) longestBlocked() []Fact {
	blocked := slices.DeleteFunc(slices.Clone(p.Threads), func(t Thread) bool { return t.State != 'D' || t.Asleep < hangsAfter })
	if len(blocked) == 0 || p.FrozenBy != "" {
		return nil
	}
	t := slices.MaxFunc(blocked, func(a, b Thread) int { return cmp.Compare(a.Asleep, b.Asleep) })
	return []Fact{t.fact(p.ref()), t.stackFact(p.PID)}
}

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

// stalledDaemon is the cause for the runtime or the kubelet, if that is halted or silence says for how long it has done
// nothing. It shows the thread that has been longest in an uninterruptible sleep.
func stalledDaemon(cause Cause, who string, p evidence.Process, silence string) (Cause, bool) {
	cause.Advice = "ask the node's operator to look at the " + cause.Culprit
	halted := cause.noteHalt(p, who)
	if silence != "" {
		cause.Evidence = append(cause.Evidence, Fact{Text: silence, PID: p.PID})
	}
	if blocked := filter(p.Threads, func(t evidence.Thread) bool { return t.State == 'D' && t.Asleep >= hangsAfter }); len(blocked) > 0 && p.FrozenBy == "" {
		longest := slices.MaxFunc(blocked, func(a, b evidence.Thread) int { return cmp.Compare(a.Asleep, b.Asleep) })
		cause.Evidence = append(cause.Evidence, blockedFacts(longest, p.Ref())...)
	}
	return cause, halted || silence != ""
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
	p, silence := s.Node.Host.Runtime, ""
	if silent := s.Node.Runtime.Silent; silent >= starvedFor || silent >= runtimeSilentFor && !p.Runnable() {
		silence = "it has not answered a list call for " + safetext.Duration(silent)
	}
	return stalledDaemon(Cause{
		Summary:        "the container runtime does not answer",
		OperatorAdvice: "running containers survive a restart of the runtime; first have it dump its goroutines with SIGUSR1, and read its log",
		Command:        runtimeLog(s, ""), Culprit: "runtime",
	}, "the container runtime", p, silence)
}

// proveKubeletStalled explains a pod for which nothing is being done, on a node whose kubelet does nothing at all.
func proveKubeletStalled(s evidence.Snapshot) (Cause, bool) {
	if !s.Call.IsZero() || s.Step == step.InitContainer {
		return Cause{}, false
	}
	relist, silence := s.Node.Kubelet.LastRelist, ""
	// A kubelet that waits for a slow runtime is silent too.
	if silent := s.Node.Now.Sub(relist); !relist.IsZero() && silent >= kubeletSilentFor && s.Node.Runtime.Silent < runtimeSilentFor {
		silence = "it last listed the pods " + safetext.Duration(silent) + " ago, which it should do every second"
	}
	return stalledDaemon(Cause{
		Summary:        "the kubelet has stopped calling the runtime",
		OperatorAdvice: "running containers survive a restart of the kubelet; first read its log",
		Command:        kubeletLog(s, ""), Culprit: "kubelet",
	}, "the kubelet", s.Node.Host.Kubelet, silence)
}

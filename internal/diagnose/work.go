package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A trail is goroutines of which each waits for the next.
type trail []evidence.Goroutine

// trails returns each way from one of a program's goroutines for the pod to one that waits for no other.
func trails(work []evidence.Goroutine, role evidence.Role) (all []trail) {
	var t trail
	for i, g := range work {
		if g.Role != role || g.Depth > len(t) {
			continue
		}
		t = append(t[:g.Depth], g)
		if i+1 == len(work) || work[i+1].Depth <= g.Depth {
			all = append(all, slices.Clone(t))
		}
	}
	return all
}

func (t trail) last() evidence.Goroutine { return t[len(t)-1] }

// own is the part that works for the pod, up to the first lock that another goroutine holds.
func (t trail) own() trail {
	if i := slices.IndexFunc(t, func(g evidence.Goroutine) bool { return g.Holds }); i > 0 {
		return t[:i]
	}
	return t
}

// blockedPrefix returns the goroutines that have not moved, up to a lock holder that is making progress. It reports
// false if the pod's own work has moved.
func (t trail) blockedPrefix() (trail, bool) {
	moves := slices.IndexFunc(t, func(g evidence.Goroutine) bool { return g.Still < hangsAfter })
	if moves < 0 {
		return t, true
	}
	return t[:moves], moves > 0 && t[moves].Holds
}

func (t trail) in(parts ...string) bool {
	return slices.ContainsFunc(t, func(g evidence.Goroutine) bool { return g.In(parts...) })
}

// inLockOrSyscall reports whether the goroutine waits for a lock or in a system call, neither of which is meant to last.
func inLockOrSyscall(g evidence.Goroutine) bool {
	return strings.HasSuffix(g.Wait, "Lock") || g.Wait == "syscall"
}

// criCall returns the CRI method that the kubelet's goroutine is calling, if any.
func criCall(g evidence.Goroutine) step.Name {
	f, calls := g.FrameIn("v1.(*runtimeServiceClient).", "v1.(*imageServiceClient).")
	if !calls {
		return ""
	}
	return step.Name(f.Function[strings.LastIndexByte(f.Function, '.')+1:])
}

// blockedIn words a trail that stands still, for the program that it starts in.
func blockedIn(s evidence.Snapshot, program string, t trail) Cause {
	own, end := t.own(), t.last()
	cause := Cause{
		Summary:  fmt.Sprintf("%s is blocked%s, waiting for %s", program, while(own), awaited(own.last())),
		Advice:   "ask the node's operator to run crilens explain --verbose for this pod",
		Culprit:  string(end.Role) + " in " + functionOf(end).Function,
		Evidence: trailFacts(s, t),

		OperatorAdvice: "search " + program + "'s log and its bug reports for " + functionOf(end).Short() +
			"; if it stays there, restart it, which running containers survive. Save the stacks first",
		Command: command("crilens", "explain", "--verbose", s.Pod.String()),
	}
	if len(t) > len(own) {
		cause.Summary = fmt.Sprintf("the pod waits behind %s: %s is blocked%s, waiting for %s, and appears to hold a lock that this pod needs",
			whoseWork(s, end), program, while(t[len(own):]), awaited(end))
	}
	if end.Wait == "syscall" {
		cause.OperatorAdvice = "find the filesystem, driver or scanner that holds up the system call, as a restart would not help. Print the stacks, the kernel's too"
		for _, b := range s.Host.Blocked {
			if b.Of == end.Of && b.Asleep >= hangsAfter {
				cause.Evidence = append(cause.Evidence, threadFact(b.Thread, b.Of), stackFact(b.Thread, b.Of.PID))
			}
		}
	}
	return cause
}

func whoseWork(s evidence.Snapshot, g evidence.Goroutine) string {
	if g.Pod != "" && g.Pod != s.Pod.UID {
		return "another pod"
	}
	return "other work"
}

// functionOf returns the innermost frame of the program's own code.
func functionOf(g evidence.Goroutine) evidence.Frame { return g.Frames[g.Innermost()] }

// trailFacts starts with the goroutine that all the others wait for.
func trailFacts(s evidence.Snapshot, t trail) (facts []Fact) {
	for _, g := range slices.Backward(t) {
		facts = append(facts, goroutineFact(s, g))
	}
	return facts
}

func goroutineFact(s evidence.Snapshot, g evidence.Goroutine) Fact {
	text := fmt.Sprintf("goroutine %d of %s is in %s [%s]", g.ID, g.Of, functionOf(g).Short(), g.Wait)
	if g.Still >= hangsAfter {
		text += ", and has been for at least " + safetext.Duration(g.Still)
	}
	if g.Holds {
		text += "; it appears to hold the lock"
	}
	if g.Pod != "" && g.Pod != s.Pod.UID {
		name := g.Pod
		if other := s.Node.Runtime.Pods[g.Pod]; other != nil {
			name = other.Pod.String()
		}
		text += "; it works for pod " + name
	}
	return Fact{Text: text, PID: g.Of.PID}
}

// workFacts says where each of the pod's goroutines is, or why that is not known.
func workFacts(s evidence.Snapshot) (facts []Fact) {
	facts = asFacts(s.Node.Stacks.Blind...)
	for _, g := range s.Work {
		if !g.Idle() {
			facts = append(facts, goroutineFact(s, g))
		}
	}
	return facts
}

// stackFacts is workFacts with the stacks, and with the kubelet's main loop if that is held up.
func stackFacts(s evidence.Snapshot) (facts []Fact) {
	facts = asFacts(s.Node.Stacks.Blind...)
	work := s.Work
	if loop := s.Node.Stacks.MainLoop; len(loop) > 0 && loop[0].Still >= hangsAfter && (loop[0].Pod == "" || loop[0].Pod != s.Pod.UID) {
		work = slices.Concat(work, loop)
	}
	for _, g := range work {
		facts = append(facts, goroutineFact(s, g))
		for i, f := range g.Frames {
			// Of the libraries further out, only the function that the program called says anything.
			called := i+1 < len(g.Frames) && !g.Frames[i+1].Plumbing()
			if !f.Plumbing() || called && i < g.Innermost() {
				facts = append(facts, Fact{Text: "  at " + f.Short()})
			}
		}
	}
	return facts
}

// while says in plain words what the trail is doing, going by its innermost function that is known.
func while(t trail) string {
	for _, g := range slices.Backward(t) {
		for _, f := range g.Frames {
			if i := slices.IndexFunc(places, func(p place) bool { return strings.Contains(f.Function, p.function) }); i >= 0 {
				return " while " + places[i].words
			}
		}
	}
	return ""
}

// awaited says in plain words what a goroutine waits for.
func awaited(g evidence.Goroutine) string {
	inner := evidence.Goroutine{Frames: g.Frames[:g.Innermost()+1]}
	switch {
	case strings.HasSuffix(g.Wait, "Lock"):
		return "a lock"
	case g.CallsShim():
		return "the pod's shim"
	case inner.In("(*PodSandbox).Wait", ").waitSandboxStop", ").waitContainerStop"):
		return "word that the pod's process has ended"
	case inner.In("os/exec.(*Cmd).", "os.(*Process).Wait"):
		return "a program that it started"
	case inner.In("k8s.io/client-go/rest."):
		return "the API server"
	case inner.In("net/http."):
		return "the answer to an HTTP request"
	case inner.In("google.golang.org/grpc.", "containerd/ttrpc."):
		return "another program's answer"
	}
	return cmp.Or(map[string]string{"syscall": "a system call to return", "IO wait": "a socket or a pipe"}[g.Wait], "another part of itself")
}

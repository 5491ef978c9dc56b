package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A holder is a sandbox or a container, which holds a name for as long as the runtime has it.
type holder struct {
	// container is empty for a sandbox.
	id, container string
	runs          bool
	created       time.Time
}

// proveNameReserved explains a pod that needs a name which something holds that nobody is working on. The runtime makes
// a name of the pod's name and UID, the container's name, and the number of the attempt.
func proveNameReserved(s evidence.Snapshot) (Cause, bool) {
	if s.Deleting || !s.Node.ListedAnew() || outlivesFailure(s) || earlierAttemptGoesOn(s) {
		return Cause{}, false
	}
	h, found := nameHolder(s)
	if !found {
		return Cause{}, false
	}
	what, inspect, remove := "sandbox", "inspectp", "rmp"
	if h.container != "" {
		what, inspect, remove = "container", "inspect", "rm"
	}
	cause := Cause{
		Summary:        fmt.Sprintf("a dead %s holds the name that the pod's next %[1]s needs, and nobody is working on it", what),
		Advice:         "ask the node's operator to remove the dead " + what + ", or make the pod anew, which gives it another name",
		OperatorAdvice: "remove the dead " + what + ", and the kubelet's next attempt succeeds; a restart of the runtime would keep it",
		Command:        command("crictl", remove, h.id),
	}
	if h.runs {
		cause.Summary = fmt.Sprintf("a running %s that the kubelet did not make holds the name that the pod's next %[1]s needs", what)
		cause.Advice = "ask the node's operator who made that " + what + ", or make the pod anew, which gives it another name"
		cause.OperatorAdvice = "find out who made that " + what + "; the pod goes on once it is stopped and removed. To see it"
		cause.Command = command("crictl", inspect, h.id)
	}
	text := fmt.Sprintf("the runtime has %s %.12s, made %s ago", what, h.id, safetext.Duration(s.Node.Now.Sub(h.created)))
	cause.Evidence = append([]Fact{{Text: text}}, attempts(s)...)
	return cause, true
}

// nameHolder looks up the ID that a refusal names. Where refusals are not seen, it looks for what has the very name that
// the kubelet will ask for. What the kubelet made itself it counts, and so gets past, unless that keeps failing.
func nameHolder(s evidence.Snapshot) (holder, bool) {
	pod := s.InRuntime()
	refused := func(id string, foreign, runs bool) bool {
		return s.ErrorClass == step.NameReserved && strings.Contains(s.LastError, id) && (foreign || !runs && keepsFailing(s) && s.Abandoned.IsZero())
	}
	var nextSandbox, nextContainer uint32
	ready := false
	for _, sandbox := range pod.Sandboxes {
		if !sandbox.Foreign {
			nextSandbox, ready = sandbox.Attempt+1, ready || sandbox.Ready
		}
	}
	for _, c := range pod.Containers {
		if !c.Foreign && c.Name == s.Container {
			nextContainer = c.Attempt + 1
		}
	}
	// A pod that is not in the API may be no kubelet's at all.
	waits := s.API != nil && s.Step.Is(step.Assumed)
	for _, sandbox := range pod.Sandboxes {
		if refused(sandbox.ID, sandbox.Foreign, sandbox.Ready) || waits && !ready && sandbox.Foreign && sandbox.Attempt == nextSandbox {
			return holder{id: sandbox.ID, runs: sandbox.Ready, created: sandbox.Created}, true
		}
	}
	for _, c := range pod.Containers {
		runs := c.State == evidence.Running
		if refused(c.ID, c.Foreign, runs) || waits && ready && c.Foreign && c.Name == s.Container && c.Attempt == nextContainer {
			return holder{c.ID, c.Name, runs, c.Created}, true
		}
	}
	return holder{}, false
}

// earlierAttemptGoesOn reports whether a goroutine of the runtime has long been making a sandbox or a container of the pod.
func earlierAttemptGoesOn(s evidence.Snapshot) bool {
	return slices.ContainsFunc(s.Work, func(g evidence.Goroutine) bool {
		call := handledBy(g)
		return g.Role == evidence.AsRuntime && !g.Holds && g.Still >= hangsAfter && (call == step.RunPodSandbox || call == step.CreateContainer)
	})
}

// refusedRetries words a loop of refusals whose name no sandbox or container was found to hold.
func refusedRetries(s evidence.Snapshot, loop Cause) Cause {
	loop.Evidence = append(loop.Evidence, workFacts(s)...)
	if earlierAttemptGoesOn(s) {
		loop.Summary = fmt.Sprintf("the runtime is still at work on an earlier %s, and has refused %d retries", s.Step, s.Repeats)
		loop.Advice = "wait for the first attempt to end, or ask the node's operator to restart the runtime"
		loop.OperatorAdvice = "see what the first attempt waits for, and restart the runtime if it never ends; print its stack"
		loop.Command = command("crilens", "explain", "--verbose", s.Pod.String())
		return loop
	}
	loop.Summary = fmt.Sprintf("the runtime has refused %d attempts, as the name is reserved; an earlier attempt may still hold it", s.Repeats)
	loop.Advice = "if the next attempts are refused too, ask the node's operator what holds the name"
	loop.adviseOperator(s, "see what became of the attempt that reserved the name", evidence.RuntimeLog)
	return loop
}

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// proveHookHung explains a lifecycle hook that has not returned. The kubelet runs a pod's hooks in the same worker that
// starts its other containers and stops it, and gives a postStart hook no time limit.
func proveHookHung(s evidence.Snapshot) (Cause, bool) {
	witness := hookWitness(s)
	if witness == "" {
		return Cause{}, false
	}
	hook, after, passed := s.Hook(), []string(nil), false
	for _, spec := range s.Specs() {
		if c, _ := s.InRuntime().Latest(spec.Name); passed && c.State != evidence.Running {
			after = append(after, spec.Name)
		}
		passed = passed || spec.Name == s.Container
	}

	summary := hookTitle(s) + " has not returned"
	advice := "the kubelet abandons the hook when the grace period ends; make it return sooner"
	holder, ended := outputHolder(s)
	if ended {
		summary = strings.TrimSuffix(summary, "has not returned") + "has ended, but " + holder.Name + " keeps its output open, and the kubelet waits for that"
	}
	path := hookPath(s, holder)
	if summary += itsCondition(s, path); s.Step == step.PostStartHook {
		advice = "make the hook return or give it a time limit, as the kubelet sets none"
		if hook.HTTPGet == nil && hook.Sleep == nil {
			advice += "; ending its process frees the pod"
		}
		switch {
		case s.Deleting:
		case len(after) > 0:
			summary += fmt.Sprintf("; it holds up %s and would hold up the pod's deletion", listOf("container", after))
		default:
			summary += "; it would hold up the pod's deletion"
		}
	}

	facts := []Fact{{Text: witness}}
	var traits Trait
	if ended {
		advice = "redirect the output of what the hook starts in the background, as with >/dev/null 2>&1"
		text := "the hook's own process is gone, and " + holder.Ref().String() + " holds the pipe from which the shim reads its output"
		facts = append([]Fact{{Text: text, PID: holder.PID}}, facts...)
	} else if !seenAtRest(s) {
		traits = Provisional
	}
	cause := Cause{Traits: traits, Summary: summary, Advice: advice + "; to see the hook", Command: showSpec(s, s.Container, "lifecycle"), Evidence: facts}
	// A hook often waits for the container's own program.
	if q, printed := containerQuote(s, s.Pod.UID, s.Container); printed && (q.Fails || q.Count > 1) {
		cause.Quotes = []evidence.Quote{q}
	}
	return cause.ofWorkload(s, path), true
}

// hookPath follows the hook's own process, what it has left behind, or the kubelet's request. It is nil if none is seen.
func hookPath(s evidence.Snapshot, left evidence.Process) waitfor.Path {
	if left.PID != 0 {
		return pathFrom(s, left)
	}
	if path := ownCall(s); len(path) > 1 {
		return path
	}
	for _, p := range s.Host.Processes {
		// The process of an exec probe is younger.
		if p.Role == evidence.InContainer && p.Head && !p.Main && s.Awaits(p) && p.Started.After(s.Since.Add(-ProvenWithin)) {
			return pathFrom(s, p)
		}
	}
	return nil
}

// ownCall follows the connection that the kubelet or the runtime has for the step, if that can be told.
func ownCall(s evidence.Snapshot) waitfor.Path {
	return s.Host.Waits.Follow(nil, waitfor.Edge{To: s.CallKey()})
}

// ofWorkload is along for a wait that begins in one of the pod's own programs. That is the pod's own matter, and its advice
// stands, unless the wait leads to a fault or to another party on the node.
func (c Cause) ofWorkload(s evidence.Snapshot, path waitfor.Path) Cause {
	if len(path) < 2 {
		return c
	}
	followed := c.along(s, path)
	leaves := lastOwner(path).UID != s.Pod.UID && path.Index(waitfor.Process) >= 0
	if !leaves && !path.End().State.Fault() {
		followed.OperatorAdvice, followed.Command, followed.Culprit = c.OperatorAdvice, c.Command, ""
	} else if followed.Command != c.Command {
		followed.Advice = "mend what it waits for; the node's operator can see the whole chain of waits"
	}
	return followed
}

// hookWitness says what shows the step's hook to be running, if anything does.
func hookWitness(s evidence.Snapshot) string {
	in, isHook := map[step.Name]evidence.Stage{step.PostStartHook: evidence.InPostStart, step.PreStopHook: evidence.InPreStop}[s.Step]
	switch _, stage := stageSeen(s, s.Container); {
	case isHook && !s.Call.IsZero():
		return "the kubelet's call that runs the hook is still in flight"
	case isHook && stage == in:
		return "the kubelet's goroutine for the hook, or the hook's process, is still there"
	}
	return ""
}

// seenAtRest reports whether the processes that the hook waits for have been found, and each of their threads has slept
// for long enough that a blocked one would have been named.
func seenAtRest(s evidence.Snapshot) bool {
	awaited := filter(s.Host.Processes, func(p evidence.Process) bool { return p.Role == evidence.InContainer && s.Awaits(p) })
	return len(awaited) > 0 && !slices.ContainsFunc(awaited, func(p evidence.Process) bool {
		return slices.ContainsFunc(p.Threads, func(t evidence.Thread) bool { return t.Asleep < hangsAfter })
	})
}

// outputHolder finds what an exec hook that has ended left behind with its output. An exec's own process is a child of
// the shim, and its orphans go to the PID 1 of the container or the sandbox.
func outputHolder(s evidence.Snapshot) (holder evidence.Process, found bool) {
	if s.Executable == "" && s.Hook().Exec == nil {
		return holder, false
	}
	for _, p := range s.Host.Processes {
		switch name := s.ContainerName(p.ContainerID); {
		case p.Role != evidence.InContainer || name != "" && name != s.Container:
		case p.Head && !p.Main:
			return holder, false
		// A process's start is known only to a tick of the clock.
		case p.HoldsExecOutput && !found && p.Started.After(s.Since.Add(-time.Second)):
			holder, found = p, true
		}
	}
	return holder, found && s.Host.Omitted == 0
}

// hookTitle says what the hook does, without its arguments or its URL.
func hookTitle(s evidence.Snapshot) string {
	kind, does := "postStart", s.Executable
	if s.Step == step.PreStopHook {
		kind = "preStop"
	}
	switch hook := s.Hook(); {
	case hook.Exec != nil && len(hook.Exec.Command) > 0:
		does = cmp.Or(does, hook.Exec.Command[0])
	case hook.HTTPGet != nil:
		does = "HTTP GET on port " + safetext.Name(hook.HTTPGet.Port.String())
	case hook.Sleep != nil:
		does = "a sleep of " + safetext.Duration(time.Duration(min(hook.Sleep.Seconds, 1<<31))*time.Second)
	}
	return withDetail("the "+kind+" hook of container "+s.Container, does)
}

// listOf writes "container a", "containers a, b", or a few and how many more.
func listOf(noun string, names []string) string {
	return english.PluralWord(len(names), noun, "") + " " + safetext.Some(names, 3)
}

// withDetail adds the detail in parentheses, if there is one.
func withDetail(text, detail string) string {
	return strings.TrimSuffix(text+" ("+detail+")", " ()")
}

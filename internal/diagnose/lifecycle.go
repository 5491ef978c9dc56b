package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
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
			summary += "; it holds up " + listOf("container", after) + when(!s.Node.Kubelet.CancelsOnDelete(), " and would hold up the pod's deletion")
		case !s.Node.Kubelet.CancelsOnDelete():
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
	if len(path) == 1 && !ended {
		facts = append(facts, pathFacts(s, path)...) // it has no chain to name its process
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

// The exit codes of a container that could not be started, and of a process that a signal has ended.
const exitStartError, exitKilled, exitTerminated = 128, 137, 143

// execWithoutContainer matches the errors of an exec whose container has ended, or whose runtime has.
var execWithoutContainer = lazy.Regexp(`(?i)stopped|exited state|no running task|not running|setns|ttrpc: closed|EOF|connection (refused|reset)`)

// proveHookFailed explains a back-off after the kubelet has stopped a container because its postStart hook failed.
func proveHookFailed(s evidence.Snapshot) (Cause, bool) {
	f := s.Failure
	if f.Step != step.PostStartHook || f.Outcome != step.Error || !afterFailure(s, longestBackOff) || failedWithItsContainer(s) {
		return Cause{}, false
	}
	cause := Cause{
		Summary:  fmt.Sprintf("the postStart hook of container %s failed, so the kubelet stopped the container and is backing off", s.Container),
		Advice:   "make the hook succeed; the events show each failure",
		Command:  podEvents(s),
		Evidence: kubeletSays(s, "PostStartHookError"),
	}
	if f.Error == "" {
		return cause, true
	}
	cause.Evidence = []Fact{failureFact(s)}
	if f.ExitCode != 0 {
		cause.Summary += fmt.Sprintf(": it exited with %d", f.ExitCode)
		return cause, true
	}
	cause = withError(s, cause, f.Error)
	if known, _ := errtable.Match(f.Error); known.Field == "command" {
		cause.Command = showSpec(s, s.Container, "lifecycle.postStart")
	}
	return cause, true
}

// failedWithItsContainer reports whether the hook may have failed only because the container had crashed under it.
func failedWithItsContainer(s evidence.Snapshot) bool {
	if f := s.Failure; f.Error != "" {
		return f.ExitCode == exitKilled || f.ExitCode == 0 && execWithoutContainer().MatchString(f.Error)
	}
	return !slices.Contains([]int32{0, exitKilled, exitTerminated}, lastExit(s).ExitCode)
}

const handleSigterm = "handle SIGTERM in the program, start it with exec from a shell script, or run it under an init such as tini"

// proveSigtermIgnored explains a stop that is going to take its whole grace period, because the signal does nothing.
func proveSigtermIgnored(s evidence.Snapshot) (Cause, bool) {
	p, found := signalled(s, discardsSigterm)
	return Cause{
		Summary:  fmt.Sprintf("%s in %s does not handle SIGTERM, and will be killed when the grace period ends in %s", p.Name, containerOf(s, p), safetext.Duration(graceLeft(s))),
		Advice:   handleSigterm + "; no command mends that in a running pod",
		Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that SIGTERM is discarded", p.Ref()), PID: p.PID}},
		Step:     step.StopContainer,
	}, found
}

// discardsSigterm goes by the kernel's rule that PID 1 of a namespace gets only the signals that it handles.
func discardsSigterm(p evidence.Process) bool {
	return p.Sigterm == evidence.SignalIgnored || p.Sigterm == evidence.SignalDefault && p.NamespaceInit
}

// signalledWithin is how long after a stop has begun the OCI runtime has sent the signal, or is there to be seen.
const signalledWithin = time.Second

// proveDraining explains a stop whose container gets its signal, and is using the time that it was granted.
func proveDraining(s evidence.Snapshot) (Cause, bool) {
	p, found := signalled(s, func(p evidence.Process) bool {
		return (p.Sigterm == evidence.SignalCaught || p.Sigterm == evidence.SignalBlocked) && !p.Stopped
	})
	return Cause{
		Summary:  fmt.Sprintf("%s in %s handles SIGTERM and is using its grace period, of which %s is left", p.Name, containerOf(s, p), safetext.Duration(graceLeft(s))),
		Advice:   "wait, or see what it is finishing",
		Command:  kubectl(s, "logs", s.Pod.Name, "-c", s.ContainerName(p.ContainerID)),
		Evidence: []Fact{{Text: fmt.Sprintf("the signal masks of %s show that it takes SIGTERM", p.Ref()), PID: p.PID}},
		Step:     step.StopContainer,
	}, found && cmp.Or(s.Host.At, s.Node.Now).Sub(cmp.Or(s.Call, s.Since)) >= signalledWithin
}

// graceLeft is how much is left of the grace period of a stop; not positive if there is no stop, or none is left.
func graceLeft(s evidence.Snapshot) time.Duration {
	switch {
	case s.Step == step.StopContainer && !s.Call.IsZero():
		return s.Granted - s.Node.Now.Sub(s.Call)
	case s.MayHide(step.StopContainer) && s.API != nil && s.API.DeletionTimestamp != nil:
		return s.API.DeletionTimestamp.Sub(s.Node.Now) // that is the end of the grace period
	}
	return 0
}

// signalled finds a main process that fits, has had SIGTERM and is within its grace period.
func signalled(s evidence.Snapshot, fits func(evidence.Process) bool) (evidence.Process, bool) {
	return find(s.Host.Processes, func(p evidence.Process) bool {
		name := s.ContainerName(p.ContainerID)
		return p.Head && p.Main && p.Dying == 0 && name != "" && graceLeft(s) > 0 && s.Concerns(p.ContainerID) && fits(p) && gotSigterm(s, name)
	})
}

// gotSigterm rules out a container with another stop signal, and one that may not have been signalled yet.
func gotSigterm(s evidence.Snapshot, name string) bool {
	hooks := evidence.HooksOf(evidence.SpecOf(s.API, name))
	id, stage := stageSeen(s, name)
	if hooks.StopSignal != nil && *hooks.StopSignal != corev1.SIGTERM || s.Node.Runtime.OtherSignal[id] {
		return false
	}
	switch stage = cmp.Or(stage, s.Stages[id]); {
	case slices.ContainsFunc(s.Host.Processes, func(p evidence.Process) bool { return p.Verb == "kill" && p.ContainerID == id }):
		return false // the OCI runtime is still to send it
	case !s.Call.IsZero(), stage == evidence.Signalled:
		return true
	case evidence.IsInit(s.API, name):
		return false // a sidecar waits for its turn
	}
	return stage == evidence.PastPreStop || hooks.PreStop == nil && (stage == evidence.StageUnseen || stage == evidence.PastPostStart)
}

// Killed is the cause of a stop that took its whole grace period. during is what was found meanwhile, and may be nil.
func Killed(container string, grace time.Duration, during *Cause) Cause {
	summary := fmt.Sprintf("container %s did not exit within its grace period of %s and was killed", container, safetext.Duration(grace))
	cause := Cause{Code: Unknown, Traits: Symptom}
	advice := "make the container exit sooner on its stop signal, or raise terminationGracePeriodSeconds"
	if during != nil && during.Code != Unknown {
		cause = *during
	}
	switch cause.Code {
	case Unknown:
	case "sigterm-ignored":
		summary, advice = summary+", as it does not handle SIGTERM", handleSigterm
	case "draining":
		summary += ": it handled SIGTERM, but ran out of time"
		cause.Traits, advice = Silent, "make it finish sooner after SIGTERM, or raise terminationGracePeriodSeconds"
	default:
		summary, advice = summary+"; until then, "+cause.Summary, "find out what brought that about, so that the next stop is not held up"
	}
	// What was to be run while the container was there would now miss it, or hit a process that has taken its PID.
	cause.Summary, cause.OperatorAdvice, cause.Command = summary, "", ""
	cause.Advice = advice + "; there is no command, as the container is gone"
	cause.Evidence = append([]Fact{{Text: "StopContainer returned only after the time that the kubelet granted"}}, cause.Evidence...)
	return cause
}

package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// maxEvidence bounds a cause's facts. Seen has them all.
const maxEvidence = 12

// Explain returns the deepest cause that the snapshot proves, or Unknown with what was seen. A pod that runs is in no
// step, and only its status is judged.
func Explain(s evidence.Snapshot) Cause {
	atRest := s
	if s.Step == step.Readiness {
		atRest.Step = ""
	}
	if cause, unready := ExplainAtRest(atRest); unready {
		if s.Step == step.Readiness {
			cause.Traits &^= Silent | Benign // it has a budget, so the operator wants to hear of it
		}
		return cause
	}
	cause, proven := firstProven(kinds, withoutUnwitnessedPull(s))
	if !proven {
		cause = unknown(s)
	}
	cause = cause.withQuotes(s).withBusy(s)
	name := s.Step
	if s.MayHide(cause.Step) {
		name = cause.Step
	}
	if s.MayHide(cause.Step) && name.Is(step.Retried) && cause.Is(HoldsCall) {
		cause.RetriedWithin = evidence.RetryPause + reprovenWithin
	}
	if cause.Deleting = s.Deleting; s.Deleting && name.Is(step.HoldsDeletion) {
		cause.Summary += "; this holds up the pod's deletion"
	}
	return cause.sanitize()
}

// ExplainNode returns the problems of the whole node that are proven without any pod being stuck.
func ExplainNode(node *evidence.Node) []Cause {
	var causes []Cause
	for _, kind := range filter(kinds, func(k Kind) bool { return k.Traits&WholeNode != 0 }) {
		if cause, ok := firstProven([]Kind{kind}, evidence.Snapshot{Node: node}); ok {
			causes = append(causes, cause.sanitize())
		}
	}
	return causes
}

func firstProven(among []Kind, s evidence.Snapshot) (Cause, bool) {
	for _, kind := range among {
		if cause, ok := kind.Prove(s); ok {
			cause.Code, cause.Traits = kind.Code, cause.Traits|kind.Traits
			return cause, true
		}
	}
	return Cause{}, false
}

// Seen lists all the evidence in the snapshot, whether or not it proves anything.
func Seen(s evidence.Snapshot, logs bool) []Fact {
	runtime, kernel, pod := s.Node.Runtime, s.Node.Host.Kernel, s.InRuntime()
	facts := asFacts(when(runtime.Name != "", "runtime: "+runtime.Name+" "+runtime.Version), when(kernel != "", "kernel: "+kernel))
	for _, sandbox := range pod.Sandboxes {
		facts = append(facts, Fact{Text: fmt.Sprintf("sandbox %.12s: ready=%t, made %s ago",
			sandbox.ID, sandbox.Ready, safetext.Duration(s.Node.Now.Sub(sandbox.Created)))})
	}
	for _, c := range pod.Containers {
		facts = append(facts, Fact{Text: fmt.Sprintf("container %s (%.12s), attempt %d: %s, made %s ago",
			c.Name, c.ID, c.Attempt, c.State, safetext.Duration(s.Node.Now.Sub(c.Created)))})
	}
	return sanitize(slices.Concat(facts, attempts(s), logFacts(s, logs), pullFacts(s.Pull), allVolumeFacts(s.Volumes), resourceFacts(s.Node.Resources), hostFacts(s), stackFacts(s)))
}

func attempts(s evidence.Snapshot) []Fact {
	return asFacts(
		when(!s.Call.IsZero(), fmt.Sprintf("%s has been in flight for %s", s.Step, safetext.Duration(s.Node.Now.Sub(s.Call)))),
		when(s.LastError != "", "last error: "+s.LastError))
}

// sanitize bounds all text in a cause, so that no rule can forget to, and then completes its advice.
func (c Cause) sanitize() Cause {
	c.Summary, c.Advice, c.OperatorAdvice = safetext.Line(c.Summary, 600), safetext.Line(c.Advice, 300), safetext.Line(c.OperatorAdvice, 300)
	c.Evidence = sanitize(c.Evidence[:min(len(c.Evidence), maxEvidence)])
	for i, hop := range c.Chain {
		c.Chain[i].Text, c.Chain[i].Name = safetext.Message(hop.Text), safetext.Message(hop.Name)
	}
	return c.appendCommand()
}

// appendCommand ends the advice in the command, and says where to run that.
func (c Cause) appendCommand() Cause {
	switch {
	case c.Command == "" || safetext.Message(c.Command) != c.Command:
		c.Command = "" // one that is shortened or mended would be another command
	case !strings.HasPrefix(c.Command, "kubectl "):
		c.OperatorAdvice = c.AdviceForOperator() + " (on the node): " + c.Command
	case c.OperatorAdvice != "":
		c.OperatorAdvice += " (from anywhere): " + c.Command
	default:
		c.Advice += " (from anywhere): " + c.Command
	}
	return c
}

func sanitize(facts []Fact) []Fact {
	facts = slices.Clone(facts)
	for i, f := range facts {
		facts[i].Text, facts[i].Path = safetext.Message(f.Text), safetext.Message(f.Path)
	}
	return facts
}

func unknown(s evidence.Snapshot) Cause {
	cause := Cause{
		Code: Unknown, Traits: Symptom,
		Summary:  "the runtime has not answered, and nothing that crilens can see shows why",
		Advice:   "ask the node's operator to run crilens explain --verbose for this pod",
		Evidence: slices.Concat(attempts(s), disagreements(s), asFacts(s.Node.Host.Blind), asFacts(s.Node.Logs.Unread...), workFacts(s), podHostFacts(s.Host)),
	}
	log := evidence.RuntimeLog
	if s.Call.IsZero() {
		log = evidence.KubeletLog
	}
	cause.adviseOperator(s, "if the pod stays like this, report it as a bug", log)
	thread, asleep := find(s.Host.Blocked, func(b evidence.BlockedThread) bool {
		_, inTheWay := blockedStep(s, b)
		return inTheWay && b.Asleep >= hangsAfter
	})
	switch {
	case asleep:
		cause.Summary = fmt.Sprintf("the %s is asleep in the kernel on one of the pod's files, for a reason that crilens does not recognise", thread.Role)
		cause.OperatorAdvice = "look in the kernel stack for the filesystem, driver or scanner that holds the file"
		cause.Command = fmt.Sprintf("cat /proc/%d/task/%d/stack", thread.Of.PID, thread.TID)
		if path := threadPath(s, thread.Thread); len(path) > 1 {
			cause.Summary += itsCondition(s, path)
			cause = cause.along(s, path)
		}
	case s.Pull.Contested:
		cause.Summary = "the pod may be pulling an image, or queued behind another pod's pull; nothing shows whose the pull under way is"
		cause.Evidence = slices.Insert(cause.Evidence, 0, Fact{Text: describePull(s.Pull, s.Node)})
		cause.OperatorAdvice, cause.Command = "the runtime's log names the image of each pull that it has begun", runtimeLog(s, "PullImage")
	case !s.Call.IsZero():
	case s.Step.Is(step.Hook):
		cause.Summary = hookTitle(s) + " may be running; nothing that crilens can see shows whether it has returned"
		if s.Step == step.PreStopHook && s.MayHide(step.StopContainer) {
			cause.Traits |= Guess // the container may only be using its grace period
		}
	case s.Failure.Outcome.Abandoned() && s.Step != step.KubeletWait:
		cause.Summary = "the last attempt got no answer, and the kubelet is yet to try again: " + quoteForPod(s.Failure.Error)
	case s.NoCall():
		cause.Summary = "the kubelet is making no call for this pod, and nothing that crilens can see shows why"
	default:
		cause.Summary = "nothing that can be seen without the proxy shows what the pod waits for"
	}
	return cause
}

// maxStacks bounds the different kernel stacks that are shown of one process.
const maxStacks = 8

// podHostFacts lists all that was seen, whether or not it proves anything.
func podHostFacts(h evidence.Host) []Fact {
	var facts []Fact
	for _, b := range h.Blocked {
		facts = append(facts, blockedFacts(b.Thread, b.Of)...)
	}
	for _, shim := range h.Shims {
		facts = append(facts, shimFact(shim))
	}
	if h.Walk != nil {
		facts = append(facts, walkFact(*h.Walk))
	}
	for _, p := range h.Processes {
		facts = append(facts, processFacts(p)...)
	}
	if h.Omitted > 0 {
		facts = append(facts, Fact{Text: fmt.Sprintf("%d more of the pod's processes are not shown", h.Omitted)})
	}
	return facts
}

// hostFacts is all that /proc and the shim show for the step, starting with what the shim and the CRI disagree on.
func hostFacts(s evidence.Snapshot) []Fact {
	node := s.Node.Host
	facts := slices.Concat(disagreements(s), podHostFacts(s.Host), asFacts(node.Blind), processFacts(node.Runtime), processFacts(node.Kubelet))
	if node.Pressure != nil {
		facts = append(facts, pressureFact(*node.Pressure))
	}
	return facts
}

// disagreements finds the exits that the runtime missed: it listed a container as running well after the shim had
// begun to say otherwise.
func disagreements(s evidence.Snapshot) []Fact {
	var facts []Fact
	for _, shim := range s.Host.Shims {
		for _, task := range shim.Tasks {
			for _, c := range s.InRuntime().Containers {
				if c.ID == task.ID && c.State == evidence.Running && task.State != "running" &&
					shim.Unanswered == "" && s.Node.Runtime.Listed.Sub(task.Since) >= hangsAfter {
					text := fmt.Sprintf("the runtime lists container %s as running, but its shim says %s", c.Name, task.State)
					facts = append(facts, Fact{Text: text, PID: shim.Process.PID})
				}
			}
		}
	}
	return facts
}

// processFacts draws the process as a line of a tree, with a line below it for each different stack.
func processFacts(p evidence.Process) []Fact {
	if p.PID == 0 {
		return nil
	}
	indent := strings.Repeat("  ", min(p.Depth, 10))
	role := strings.Join(strings.Fields(fmt.Sprintf("%s %s %.12s", p.Role, p.Verb, p.ContainerID)), " ")
	facts := []Fact{{PID: p.PID, Text: indent + p.Ref().String() + ": " + clauses(role, "started "+p.Started.UTC().Format("15:04:05Z"),
		when(len(p.Threads)+p.Idle > 1, fmt.Sprintf("%d threads", len(p.Threads)+p.Idle)),
		when(p.Orphan, "orphaned"),
		when(p.Stopped, "stopped"),
		when(p.FrozenBy != "", "frozen by "+p.FrozenBy),
		when(p.Dying > 0, "killed or exiting for "+safetext.Duration(p.Dying)),
		when(discardsSigterm(p) && p.Head && p.Main, "no handler for SIGTERM"))}}

	// Longest asleep first, and threads in the same place as one line.
	threads := slices.SortedStableFunc(slices.Values(p.Threads), func(a, b evidence.Thread) int {
		return cmp.Or(cmp.Compare(b.File, a.File), cmp.Compare(b.Asleep, a.Asleep))
	})
	for len(threads) > 0 && len(facts) <= maxStacks {
		t, before := threads[0], len(threads)
		threads = slices.DeleteFunc(threads, func(o evidence.Thread) bool { return o.File == t.File && kernelStack(o) == kernelStack(t) })
		alike, on, where := before-len(threads)-1, cmp.Or(t.File, t.Mount.Point), kernelStack(t)
		text := clauses(fmt.Sprintf("thread %d", t.TID)+when(alike > 0, fmt.Sprintf(" and %d more", alike)),
			fmt.Sprintf("state %c", t.State)+when(t.Asleep > 0, " for "+safetext.Duration(t.Asleep)+" or more"), when(on != "", "on "+on))
		facts = append(facts, Fact{Text: indent + "  " + text + when(where != "", ": "+where), PID: p.PID, Path: t.File})
	}
	return facts
}

// kernelStack leaves out the frames that every system call has.
func kernelStack(t evidence.Thread) string {
	frames := t.Frames()
	if i := slices.IndexFunc(frames, func(f string) bool {
		return strings.HasPrefix(f, "do_syscall_") || f == "x64_sys_call" || f == "invoke_syscall"
	}); i > 0 {
		frames = frames[:i]
	}
	return strings.Join(frames, " < ")
}

func threadFact(title string, pid int, asleep time.Duration, file string) Fact {
	return Fact{Text: title + " has not woken for " + safetext.Duration(asleep) + when(file != "", ", in a call on "+file), PID: pid, Path: file}
}

func blockedFacts(t evidence.Thread, of evidence.ProcessRef) []Fact {
	return []Fact{threadFact(fmt.Sprintf("thread %d of %s", t.TID, of), of.PID, t.Asleep, t.File), stackFact(t, of.PID)}
}

func stackFact(t evidence.Thread, pid int) Fact {
	return Fact{Text: "kernel stack: " + cmp.Or(kernelStack(t), "not readable"), PID: pid}
}

func shimFact(s evidence.Shim) Fact {
	text := "shim " + s.Process.Ref().String()
	switch {
	case s.Process.Stopped:
		text += " is stopped by a signal or a debugger"
	case s.Process.FrozenBy != "":
		text += " is frozen by " + s.Process.FrozenBy
	case s.Unanswered != "":
		text += fmt.Sprintf(" has not answered %s for %s", s.Unanswered, safetext.Duration(s.Silent))
	case s.Failure != "":
		text += " could not be asked: " + s.Failure
	default:
		text += " answers"
		for i, task := range s.Tasks {
			text += fmt.Sprintf("%s %.12s is %s (%d)", []string{":", ","}[min(i, 1)], task.ID, task.State, task.PID)
		}
	}
	return Fact{Text: text + when(s.Version != 0, fmt.Sprintf("; task API v%d", s.Version)), PID: s.Process.PID}
}

func walkFact(w evidence.FileWalk) Fact {
	return Fact{Text: fmt.Sprintf("samples caught the runtime at %d different files under %s", w.Files, w.Dir), Path: w.Dir}
}

func pressureFact(p evidence.IOPressure) Fact {
	text := fmt.Sprintf("I/O pressure over the last 10s: some %.0f%%, full %.0f%%", p.Some, p.Full)
	return Fact{Text: text + when(p.Runtime != p.Some, fmt.Sprintf("; in the runtime's cgroup, some %.0f%%", p.Runtime))}
}

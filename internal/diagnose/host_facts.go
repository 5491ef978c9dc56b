package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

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

// asFacts leaves out the empty texts.
func asFacts(texts ...string) (facts []Fact) {
	for _, text := range texts {
		if text != "" {
			facts = append(facts, Fact{Text: text})
		}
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

// when is a part of a sentence that is there only if it is true.
func when(holds bool, text string) string {
	if holds {
		return text
	}
	return ""
}

// clauses joins those that are not empty.
func clauses(all ...string) string {
	return strings.Join(filter(all, func(clause string) bool { return clause != "" }), ", ")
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

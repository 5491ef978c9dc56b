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

// nodeHostFacts lists what was seen of the runtime, the kubelet and the disks.
func nodeHostFacts(n evidence.NodeHost) []Fact {
	facts := asFacts(n.Blind)
	for _, p := range []evidence.Process{n.Runtime, n.Kubelet} {
		if p.PID != 0 {
			facts = append(facts, processFacts(p)...)
		}
	}
	if n.Pressure != nil {
		facts = append(facts, pressureFact(*n.Pressure))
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
	return slices.Concat(disagreements(s), podHostFacts(s.Host), nodeHostFacts(s.Node.Host))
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
	indent := strings.Repeat("  ", min(p.Depth, 10))
	role := strings.TrimSpace(string(p.Role) + " " + p.Verb)
	if p.ContainerID != "" {
		role += fmt.Sprintf(" %.12s", p.ContainerID)
	}
	notes := []string{role, "started " + p.Started.UTC().Format("15:04:05Z")}
	for _, n := range []struct {
		holds bool
		text  string
	}{
		{len(p.Threads)+p.Idle > 1, fmt.Sprintf("%d threads", len(p.Threads)+p.Idle)},
		{p.Orphan, "orphaned"},
		{p.Stopped, "stopped"},
		{p.FrozenBy != "", "frozen by " + p.FrozenBy},
		{p.Dying > 0, "killed or exiting for " + safetext.Duration(p.Dying)},
		{discardsSigterm(p) && p.Head && p.Main, "no handler for SIGTERM"},
	} {
		if n.holds {
			notes = append(notes, n.text)
		}
	}
	facts := []Fact{{Text: fmt.Sprintf("%s%s: %s", indent, p.Ref(), strings.Join(notes, ", ")), PID: p.PID}}

	// Longest asleep first, and threads in the same place as one line.
	threads := slices.SortedStableFunc(slices.Values(p.Threads), func(a, b evidence.Thread) int {
		return cmp.Or(cmp.Compare(b.File, a.File), cmp.Compare(b.Asleep, a.Asleep))
	})
	for len(threads) > 0 && len(facts) <= maxStacks {
		t, before := threads[0], len(threads)
		threads = slices.DeleteFunc(threads, func(o evidence.Thread) bool { return o.File == t.File && kernelStack(o) == kernelStack(t) })
		text := fmt.Sprintf("%s  thread %d", indent, t.TID)
		if alike := before - len(threads) - 1; alike > 0 {
			text += fmt.Sprintf(" and %d more", alike)
		}
		text += fmt.Sprintf(", state %c", t.State)
		if t.Asleep > 0 {
			text += " for " + safetext.Duration(t.Asleep) + " or more"
		}
		if on := cmp.Or(t.File, t.Mount.Point); on != "" {
			text += ", on " + on
		}
		if where := kernelStack(t); where != "" {
			text += ": " + where
		}
		facts = append(facts, Fact{Text: text, PID: p.PID, Path: t.File})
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
	text := fmt.Sprintf("%s has not woken for %s", title, safetext.Duration(asleep))
	if file != "" {
		text += ", in a call on " + file
	}
	return Fact{Text: text, PID: pid, Path: file}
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
	if s.Version != 0 {
		text += fmt.Sprintf("; task API v%d", s.Version)
	}
	return Fact{Text: text, PID: s.Process.PID}
}

func walkFact(w evidence.FileWalk) Fact {
	return Fact{Text: fmt.Sprintf("samples caught the runtime at %d different files under %s", w.Files, w.Dir), Path: w.Dir}
}

func pressureFact(p evidence.IOPressure) Fact {
	text := fmt.Sprintf("I/O pressure over the last 10s: some %.0f%%, full %.0f%%", p.Some, p.Full)
	if p.Runtime != p.Some {
		text += fmt.Sprintf("; in the runtime's cgroup, some %.0f%%", p.Runtime)
	}
	return Fact{Text: text}
}

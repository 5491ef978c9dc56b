package diagnose

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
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
	return []Fact{threadFact(t, p.Ref()), stackFact(t, p.PID)}
}

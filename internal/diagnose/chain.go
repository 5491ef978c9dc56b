package diagnose

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// A chain leads from a CNI plugin or an OCI runtime down to the descendant that the others wait for.
type chain []evidence.Process

// chainOf takes a process and its descendants. It ends at one that is held by something known, or else at the deepest.
// Among equals it takes the youngest: runc starts the container's init before the hook that both then wait for.
func chainOf(tree []evidence.Process) chain {
	held := func(p evidence.Process) bool { return p.Wait.Kind != 0 || p.Stopped }
	last := 0
	for i, p := range tree {
		if best := tree[last]; held(p) && !held(best) || held(p) == held(best) && p.Depth >= best.Depth {
			last = i
		}
	}
	c := chain{tree[last]}
	for _, p := range slices.Backward(tree[:last]) {
		if p.Depth < c[0].Depth {
			c = slices.Insert(c, 0, p)
		}
	}
	return c
}

func (c chain) last() evidence.Process { return c[len(c)-1] }

func (c chain) pids() (pids []int) {
	for _, p := range c {
		pids = append(pids, p.PID)
	}
	return pids
}

// condition completes a sentence about the chain's first process, in words fit for the pod's users.
func (c chain) condition() string {
	switch last := c.last(); {
	case last.Wait.Kind == evidence.ForLock:
		return "is waiting for a file lock"
	// An event loop does not show which of its connections it waits for, if any.
	case last.Wait.Kind == evidence.ForSocket && onTheNode(last.Wait):
		return "sits idle on a connection to a daemon on the node"
	case last.Wait.Kind == evidence.ForSocket:
		return "sits idle on a network connection"
	case last.Stopped:
		return "is stopped by a signal or a debugger"
	case len(c) > 1:
		return "is waiting for its child " + last.Name
	}
	return "has not returned"
}

func onTheNode(w evidence.Wait) bool { return strings.IndexAny(w.On, "/@") == 0 }

func (c chain) facts(s evidence.Snapshot) []Fact {
	names := make([]string, len(c))
	for i, p := range c {
		names[i] = p.Ref().String()
	}
	last, text := c.last(), strings.Join(names, " > ")
	switch {
	case last.Wait.Kind != 0:
		text += " " + describeWait(last.Wait)
	case last.Stopped:
		text += " is stopped"
	default:
		text += " has run for " + safetext.Duration(s.Node.Now.Sub(c[0].Started))
	}
	facts := []Fact{{Text: text, PID: last.PID, Path: last.Wait.On}}

	switch w := last.Wait; {
	case w.By.PID != 0 && w.Kind == evidence.ForLock:
		text := w.By.String() + " holds that lock"
		if w.Others > 0 {
			text += fmt.Sprintf("; %d more in the queue", w.Others)
		}
		facts = append(facts, Fact{Text: text, PID: w.By.PID, Path: w.On})
	case w.By.PID != 0:
		facts = append(facts, Fact{Text: w.By.String() + " is at the other end", PID: w.By.PID, Path: w.On})
	case len(last.Threads) > 0 && kernelStack(last.Threads[0]) != "":
		facts = append(facts, stackFact(last.Threads[0], last.PID))
	}
	return facts
}

// advice is for the node's operator. retried says whether the kubelet tries again if the call fails.
func (c chain) advice(retried bool) (advice, cmd string) {
	switch last := c.last(); {
	case last.Wait.By.PID != 0 && last.Wait.Kind == evidence.ForLock:
		return fmt.Sprintf("find out why process %d is slow; the pod goes on once it lets go", last.Wait.By.PID), showPIDs(last.Wait.By.PID)
	case last.Wait.By.PID != 0:
		return fmt.Sprintf("read the log of %s, and restart it if it is stuck", last.Wait.By), showPIDs(last.Wait.By.PID)
	case last.Wait.Kind == evidence.ForLock:
		return "find the lock's holder; the pod goes on once it lets go", "cat /proc/locks"
	case last.Wait.Kind == evidence.ForSocket && onTheNode(last.Wait):
		return "check the daemon behind " + last.Wait.On, command("ss", "--unix", "--listening", "--processes", "src", last.Wait.On)
	case last.Wait.Kind == evidence.ForSocket:
		return "check that " + last.Wait.On + " is reachable and answers", connections(last.PID)
	case last.Stopped:
		return resume(last.PID)
	case retried:
		return fmt.Sprintf("find out what process %d waits for; if you end it, the call fails and the kubelet tries again", last.PID), showPIDs(c.pids()...)
	default:
		return fmt.Sprintf("find out what process %d waits for; if you end it, the container fails for good, as its restartPolicy is Never", last.PID), showPIDs(c.pids()...)
	}
}

// culprit is what the chain waits for, or else the given name.
func (c chain) culprit(otherwise string) string {
	if w := c.last().Wait; w.On != "" {
		return "wait:" + w.On
	}
	return otherwise
}

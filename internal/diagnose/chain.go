package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
)

// The functions in this file word a path of waits for those who may see the node.

// chainOf has a line for each hop, which goes on from the line before.
func chainOf(path waitfor.Path) (chain []view.Hop) {
	for i, h := range path {
		chain = append(chain, view.Hop{
			Text: hopText(path, i), Kind: h.To.Kind, Name: h.Name, Verb: h.Verb, Proof: h.Proof, State: h.State, PID: h.PID,
			Unit: h.Owner.Unit, Pod: when(h.Owner.Pod != "", h.Owner.Namespace+"/"+h.Owner.Pod),
		})
	}
	return chain
}

// titles say how each kind of party is named, with its name in place of the star.
var titles = map[waitfor.Kind]string{
	waitfor.Lock: "the lock on *", waitfor.Pipe: "the other end of *", waitfor.Socket: "a connection to *",
	waitfor.Mount: "the filesystem at *", waitfor.Device: "device *", waitfor.Cgroup: "the cgroup of *",
}

func partyTitle(h waitfor.Hop) string {
	switch title := strings.Replace(cmp.Or(titles[h.To.Kind], "*"), "*", cmp.Or(h.Name, "a place that is not known"), 1); {
	case h.To.Kind == waitfor.Thread:
		return fmt.Sprintf("thread %s of %s (%d)", h.To.ID, title, h.PID)
	case h.To.Kind == waitfor.Process:
		return fmt.Sprintf("%s (%d)", title, h.PID)
	case h.State == waitfor.Unresolved:
		return "a name"
	case h.To.Kind == waitfor.Peer:
		return cmp.Or(h.Name, "a server")
	default:
		return title
	}
}

func hopText(path waitfor.Path, i int) string {
	h := path[i]
	text := when(i > 0 && isChild(path, i), "its child ") + partyTitle(h)
	switch owner := h.Owner; {
	case owner == lastOwner(path[:i]), h.To.Kind == waitfor.Pod:
	case owner.Pod != "":
		text += fmt.Sprintf(" in pod %s/%s", owner.Namespace, owner.Pod)
	case owner.Unit != "":
		text += " in unit " + owner.Unit
	}
	switch which := when(h.State != "", ", which "+string(h.State)); {
	case h.State == waitfor.Looping:
		text += ", which keeps running " + h.Detail
	case h.To.Kind == waitfor.Mount:
		text += " (" + h.Detail + ")" + which
	default:
		text += which + when(h.Detail != "", "; "+h.Detail)
	}
	return strings.TrimSpace(when(h.Proof == waitfor.Guess, "probably ") + string(h.Verb) + " " + text)
}

// pathFacts has each hop as a sentence of its own, from the end of the path back, and then the last kernel stack.
func pathFacts(s evidence.Snapshot, path waitfor.Path) (facts []Fact) {
	var waiter waitfor.Hop
	for i, h := range path {
		if i > 0 {
			file := when(titles[h.To.Kind] != "" || h.To.Kind == waitfor.Peer, h.Name)
			facts = slices.Insert(facts, 0, Fact{Text: partyTitle(path[i-1]) + " " + hopText(path, i), PID: lastPID(path[:i+1]), Path: file})
		}
		if len(h.Stack) > 0 && h.State != waitfor.Looping {
			waiter = h
		}
	}
	if first := path[0]; len(path) == 1 && !first.Began.IsZero() {
		facts = []Fact{{Text: hopText(path, 0) + " has run for " + safetext.Duration(s.Node.Now.Sub(first.Began)), PID: first.PID}}
	}
	if waiter.For >= hangsAfter && waiter.File != "" {
		facts = append(facts, threadFact(partyTitle(waiter), waiter.PID, waiter.For, waiter.File))
	}
	if waiter.PID != 0 {
		facts = append(facts, stackFact(evidence.Thread{Stack: waiter.Stack}, waiter.PID))
	}
	return facts
}

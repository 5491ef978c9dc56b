package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/internal/waitfor"
)

// The functions in this file turn a path of waits into a cause. A cause's code is only a label on that path.

// pathFrom follows one of the processes that work for the pod.
func pathFrom(s evidence.Snapshot, p evidence.Process) waitfor.Path {
	return onward(s, nil, waitfor.Edge{To: p.Key}, p.Party())
}

// onward extends a path over an edge, as far as the inspection has followed it. If it has not, the party is the end.
func onward(s evidence.Snapshot, path waitfor.Path, e waitfor.Edge, party waitfor.Node) waitfor.Path {
	for _, graph := range []waitfor.Graph{s.Host.Waits, s.Node.Host.Waits} {
		if longer := graph.Follow(path, e); len(longer) > len(path) {
			return longer
		}
	}
	return append(slices.Clip(path), waitfor.Hop{Edge: e, Node: party})
}

// along gives a cause its chain and the evidence for that. If the path leads to another party, that is the culprit, and
// what it needs is the operator's advice.
func (c Cause) along(s evidence.Snapshot, path waitfor.Path) Cause {
	if c.Evidence = append(pathFacts(s, path), c.Evidence...); len(path) > 1 {
		c.Chain = chainOf(path)
	}
	if advice, cmd := remedy(s, path); advice != "" {
		c.OperatorAdvice, c.Command = advice, cmd
		// A guess does not part a pod from the others that wait for the same plugin.
		if path.Proven() || c.Culprit == "" {
			c.Culprit = fmt.Sprint(culprit(path).To)
		}
		if !path.Proven() {
			c.OperatorAdvice = "the hop marked \"probably\" is a guess; if it is right, " + advice
		}
	}
	other := lastOwner(path)
	if other.UID == "" || other.UID == s.Pod.UID {
		return c
	}
	if cause := s.Node.Pods[other.UID].Cause; cause != "" {
		c.Evidence = slices.Insert(c.Evidence, 0, Fact{Text: fmt.Sprintf("pod %s/%s is itself held up: %s", other.Namespace, other.Pod, cause)})
	}
	if q, ok := containerQuote(s, other.UID, cmp.Or(other.Container, evidence.FirstUnready(s.Node.Pods[other.UID].API))); ok {
		c.Quotes = append(c.Quotes, q)
	}
	return c
}

// culprit is the end of the path, less the children of the last party that was reached in another way. They come and go.
func culprit(path waitfor.Path) waitfor.Hop {
	for len(path) > 1 && isChild(path, len(path)-1) && !path.End().State.Fault() {
		path = path[:len(path)-1]
	}
	return path.End()
}

func isChild(path waitfor.Path, i int) bool {
	return path[i].To.Kind == waitfor.Process && path[i].Verb == waitfor.WaitsFor && path[i-1].To.Kind == waitfor.Process && path[i].Detail == ""
}

// lastOwner is that of the last process or pod on the path.
func lastOwner(path waitfor.Path) waitfor.Owner {
	for _, h := range slices.Backward(path) {
		if h.PID != 0 || h.To.Kind == waitfor.Pod {
			return h.Owner
		}
	}
	return waitfor.Owner{}
}

func pidsOn(path waitfor.Path) (pids []int) {
	for _, h := range path {
		if h.To.Kind == waitfor.Process && !slices.Contains(pids, h.PID) {
			pids = append(pids, h.PID)
		}
	}
	return pids
}

// remedy says what the end of a path needs. It is empty for one that ends in its first process, or in a child of that.
func remedy(s evidence.Snapshot, path waitfor.Path) (advice, cmd string) {
	end, pids := culprit(path), pidsOn(path)
	switch owner := lastOwner(path); {
	case end.State == waitfor.Deadlocked:
		return "none of these processes can go on, so end one of them, and have them take their locks in one order; first see what they are", showPIDs(pids...)
	case end.State == waitfor.Stopped:
		return resume(end.PID)
	case end.To.Kind == waitfor.Cgroup:
		return thaw(end.Name)
	case path.Index(waitfor.Mount) >= 0:
		return mountRemedy(s, path[path.Index(waitfor.Mount):])
	case end.State == waitfor.Unresolved:
		return "check the name that it looks up, and that the cluster's DNS answers; to see the names that exist", command("kubectl", "-n", owner.Namespace, "get", "services")
	case end.To.Kind == waitfor.Peer:
		return "check that " + cmp.Or(end.Name, "the server that it dials") + " is reachable and answers", connections(lastPID(path))
	case end.To.Kind == waitfor.Socket:
		return "check the daemon behind " + end.Name, "ss --all --numeric --processes | " + command("grep", "-F", "-e", end.Name)
	case end.To.Kind == waitfor.Lock:
		return "find the lock's holder; the pod goes on once it lets go", "cat /proc/locks"
	case end.To.Kind == waitfor.Pipe:
		return "find out what should be at the other end of the pipe; to see who waits", showPIDs(lastPID(path))
	case path.Index(waitfor.Pod) >= 0:
		return "mend that pod first; to see what holds it up", command("crilens", "explain", owner.Namespace+"/"+owner.Pod)
	case end.Verb == waitfor.HeldBy && end.PID != 0 && end.To.Kind == waitfor.Process:
		return fmt.Sprintf("find out why process %d is slow; the pod goes on once it lets go", end.PID), showPIDs(pids[slices.Index(pids, end.PID):]...)
	case path.Index(waitfor.Socket) >= 0:
		return fmt.Sprintf("find out why process %d does not answer, and restart it if it is stuck", end.PID), showPIDs(pids[slices.Index(pids, end.PID):]...)
	}
	return "", ""
}

func lastPID(path waitfor.Path) (pid int) {
	for _, h := range path {
		pid = cmp.Or(h.PID, pid)
	}
	return pid
}

// condition completes a sentence about the path's first party, for the pod's users. They learn the kinds of the hops, but
// no PID, no path, and no name or address that is not their own. It is empty if the path says nothing but that it waits.
func condition(s evidence.Snapshot, path waitfor.Path) string {
	text, link := "", ""
	say := func(clause, next string) { text, link = text+link+clause, next }
	for i, h := range path {
		owner := lastOwner(path[:i+1])
		own := owner.UID == s.Pod.UID
		to := when(own && h.Name != "", " to "+h.Name)
		switch {
		case link == "" || own || owner.UID == "" || owner.UID == lastOwner(path[:i]).UID || h.State == waitfor.Deadlocked:
		case owner.Namespace == s.Pod.Namespace:
			say("is in pod "+owner.Pod, " and ")
		default:
			say("is in another pod", " and ")
		}
		switch kind := h.To.Kind; {
		case h.State == waitfor.Deadlocked:
			say("waits for an earlier one of these: a deadlock", "")
		case kind == waitfor.Lock:
			say("is waiting for a file lock", " whose holder ")
		case kind == waitfor.Pipe:
			say("is waiting on a pipe", " whose other end ")
		// An event loop does not show which of its connections it waits for, if any.
		case kind == waitfor.Socket && h.Proof == waitfor.Guess:
			say("sits idle on a connection to a daemon on the node", " that ")
		case kind == waitfor.Socket:
			say("is waiting for a daemon on the node", " that ")
		case kind == waitfor.Mount:
			say("is blocked on "+filesystem(s, path[:i], path[i:]), " and whose daemon ")
		case kind == waitfor.Cgroup, h.State == waitfor.Stopped:
			say(string(h.State), "")
		case kind == waitfor.Peer && path[i-1].To.Kind != waitfor.Mount:
			say(map[waitfor.State]string{
				"":                 "sits idle on a network connection" + to,
				waitfor.Silent:     "gets no answer when it connects" + to,
				waitfor.Refusing:   "is refused when it connects" + to,
				waitfor.Unresolved: "appears to look up a name that does not resolve",
			}[h.State]+when(own && h.State == waitfor.Refusing && h.Detail != "", ", as "+h.Detail), "")
		case h.State == waitfor.Looping && own && (h.Detail != waitfor.UnnamedLoop || i+1 < len(path)):
			say("keeps running "+h.Detail, ", and its pod ")
		}
	}
	return text
}

// waitOf is condition for a program that works for the node, whose children the pod's users may know by name.
func waitOf(s evidence.Snapshot, path waitfor.Path) string {
	last, text := len(path)-1, condition(s, path)
	switch kind := path.End().To.Kind; {
	case last == 0:
		return cmp.Or(text, "has not returned")
	// Where nobody is found at the other end, the child is the one to look at.
	case (kind == waitfor.Pipe || kind == waitfor.Socket) && last > 1 && !slices.ContainsFunc(path[:last], func(h waitfor.Hop) bool { return h.To.Kind != waitfor.Process }):
		return "is waiting for its child " + path[last-1].Name + ", which " + text
	}
	return cmp.Or(text, "is waiting for its child "+path.End().Name)
}

// itsCondition ends a summary in the path's condition, if it has one.
func itsCondition(s evidence.Snapshot, path waitfor.Path) string {
	text := condition(s, path)
	return when(text != "", "; it "+text)
}

// The functions below word a path of waits for those who may see the node.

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
	switch title := strings.Replace(cmp.Or(titles[h.To.Kind], "*"), "*", h.Name, 1); {
	case h.To.Kind == waitfor.Thread:
		return fmt.Sprintf("thread %s of %s (%d)", h.To.ID, title, h.PID)
	case h.To.Kind == waitfor.Process:
		return fmt.Sprintf("%s (%d)", title, h.PID)
	case h.State == waitfor.Unresolved:
		return "a name"
	case h.To.Kind == waitfor.Peer:
		return cmp.Or(h.Name, "a server")
	case h.Name == "":
		return "a " + string(h.To.Kind)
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
		who := hopText(path, 0)
		who += when(strings.Contains(who, ", which "), ",")
		facts = []Fact{{Text: who + " has run for " + safetext.Duration(s.Node.Now.Sub(first.Began)), PID: first.PID}}
	}
	if waiter.For >= hangsAfter && waiter.File != "" {
		facts = append(facts, threadFact(partyTitle(waiter), waiter.PID, waiter.For, waiter.File))
	}
	if waiter.PID != 0 {
		facts = append(facts, stackFact(evidence.Thread{Stack: waiter.Stack}, waiter.PID))
	}
	return facts
}

// absentFile matches a file that an error says is missing, or a socket on which nobody listens.
var absentFile = lazy.Regexp(`(/[\w./-]+)"?:? (?:connect: )?(?:no such file or directory|connection refused)`)

// networkConfig is what the network's agent writes once it has set up the node.
func networkConfig(s evidence.Snapshot, state waitfor.State) waitfor.Node {
	return waitfor.Node{Name: cmp.Or(s.Node.Runtime.Layout.CNIConfig, "/etc/cni/net.d") + "/*.conf*", State: state}
}

// lacking follows a file that the step lacks to the pod that should make it: one that can write to its directory. If that
// pod is not Ready, the path goes on to what it waits for. A file that is not known to be absent leads to no other pod.
func (c Cause) lacking(s evidence.Snapshot, file waitfor.Node) Cause {
	dir := strings.TrimPrefix(path.Dir(file.Name), "/var")
	var unready, ready []string
	for _, uid := range slices.Sorted(maps.Keys(s.Node.Pods)) {
		pod := s.Node.Pods[uid].API
		writes := slices.ContainsFunc(evidence.HostPaths(pod), func(p string) bool { return strings.TrimPrefix(p, "/var") == dir })
		switch {
		// A pod that needs the pod network cannot be what that waits for.
		case !writes || strings.Count(dir, "/") < 2 || uid == s.Pod.UID || evidence.Finished(pod) || s.Node.Runtime.NetworkNotReady != "" && !pod.Spec.HostNetwork:
		case !evidence.Ready(pod):
			unready = append(unready, uid)
		case file.State == waitfor.Absent:
			ready = append(ready, uid)
		}
	}
	candidates, state := unready, waitfor.NotReady
	if len(candidates) == 0 {
		candidates, state = ready, ""
	}
	if len(candidates) == 0 || len(c.Chain) > 0 {
		return c
	}
	uid, pod := candidates[0], s.Node.Pods[candidates[0]].API
	edge := waitfor.Edge{To: waitfor.Key{Kind: waitfor.Pod, ID: uid}, Verb: waitfor.ProvidedBy, Proof: waitfor.Record}
	if len(candidates) > 1 {
		edge.Proof = waitfor.Guess
	}
	chain := onward(s, waitfor.Path{{Edge: waitfor.Edge{To: waitfor.Key{Kind: waitfor.File, ID: file.Name}}, Node: file}}, edge, waitfor.Node{})
	chain[1].Node = waitfor.Node{Name: "pod " + pod.Namespace + "/" + pod.Name, State: state, Owner: waitfor.Owner{Namespace: pod.Namespace, Pod: pod.Name, UID: uid}}
	if state != "" {
		c.Summary += "; the pod that should see to that is not Ready" + itsCondition(s, chain[2:])
	}
	return c.along(s, chain)
}

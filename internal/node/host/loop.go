package host

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/waitfor"
)

// loop is what the looks at a process have shown of one that tries again and again, and so has no one wait.
type loop struct {
	// child is its youngest child at the last look, and ran names the few latest. again is set once one has run twice.
	child key
	ran   []string
	again bool
	// traffic is that of its network namespace at the last look, or nil.
	traffic *proc.Traffic
	// peer is how its latest attempt to connect ended, which was seen at triedAt.
	peer    waitfor.Node
	triedAt time.Time
}

// repeats names the programs that a process keeps running, if it does.
func (ins *inspection) repeats(ctx context.Context, p *process) string {
	l := &p.loop
	if n := len(p.children); n > 0 && p.children[n-1].key() != l.child {
		name := ins.name(ctx, p.children[n-1])
		if ins.inspectAny(ctx, p.children[n-1]).Pauses() {
			name = ins.name(ctx, p) // the pause between turns says nothing of what they do
		}
		if l.again = l.again || slices.Contains(l.ran, name) && ins.table[l.child.pid] == nil; !slices.Contains(l.ran, name) {
			l.ran = append(l.ran[max(0, len(l.ran)-3):], name)
		}
		l.child = p.children[n-1].key()
	}
	// A child that has lasted longer than all the turns before it is a wait after all.
	if child := ins.table[l.child.pid]; !l.again || p.Threads > 1 || child != nil && ins.age(child) > child.Start-p.Start {
		return ""
	}
	// A shell's subshells and builtins go by its own name.
	others := slices.DeleteFunc(slices.Clone(l.ran), func(name string) bool { return name == ins.name(ctx, p) })
	return cmp.Or(strings.Join(others, ", "), waitfor.UnnamedLoop)
}

// tries says how a process's attempts to connect end. They are too short to be caught, but for those that get no answer,
// so it goes by the counters of the pod's network namespace. One attempt stands for those that follow, for a while.
func (ins *inspection) tries(ctx context.Context, p *process, node waitfor.Node) []waitfor.Edge {
	if node.Owner.UID == "" || ins.runtime == nil || ctx.Err() != nil {
		return nil
	}
	l, ownNetwork := &p.loop, ins.view.Link(p.PID, "ns/net") != ins.view.Link(ins.runtime.PID, "ns/net")
	saw := func(name string, state waitfor.State, detail string) {
		l.peer, l.triedAt = waitfor.Node{Name: name, State: state, Detail: detail}, time.Now()
	}
	if now, read := ins.view.Traffic(p.PID); read && ownNetwork {
		switch before := *cmp.Or(l.traffic, &now); {
		case now.Resent > before.Resent: // no answer, which the sockets show
		case now.Refused > before.Refused:
			dialled, answered := ins.view.Reset(p.PID)
			if saw(dialled, waitfor.Refusing, ""); answered != dialled {
				l.peer.Detail = "a rule in the pod redirects it to " + answered
			}
		case now.Dialled > before.Dialled && l.peer.State != waitfor.Silent: // a short timeout resends nothing
			l.triedAt = time.Time{}
		case now.Queries > before.Queries && now.Answers > before.Answers && time.Since(l.triedAt) > synSentFor:
			saw("", waitfor.Unresolved, "its queries are answered, and no connection follows")
		case now.Queries > before.Queries && now.Answers == 0:
			saw("", waitfor.Unresolved, "none of its queries is answered")
		}
		l.traffic = &now
	}
	own := ins.targets(ctx, p, maxOwnDescriptors)
	if loops := ownNetwork && node.State == waitfor.Looping; loops || slices.ContainsFunc(own, func(target string) bool { return strings.HasPrefix(target, "socket:") }) {
		for _, s := range ins.view.IPSockets(p.PID) {
			if s.Unanswered && (loops || slices.Contains(own, s.Name)) {
				saw(s.Remote.String(), waitfor.Silent, "")
			}
		}
	}
	if time.Since(l.triedAt) > synSentFor {
		return nil
	}
	edge := waitfor.Edge{To: waitfor.Key{Kind: waitfor.Peer, ID: cmp.Or(l.peer.Name, node.Owner.UID) + " " + string(l.peer.State)}, Verb: waitfor.Tries, Proof: waitfor.Kernel}
	// The counters are those of all the pod's containers, and do not tell a query for DNS from other datagrams.
	if l.peer.State == waitfor.Unresolved || l.peer.State == waitfor.Refusing && ins.node.Runtime.Pods[node.Owner.UID].Running() > 1 {
		edge.Proof = waitfor.Guess
	}
	ins.parties.Known(edge.To, l.peer)
	return []waitfor.Edge{edge}
}

// Package waitfor follows a wait to whoever must act next. A Source says what one party waits for, Walk asks that of
// each party that it reaches, and the graph's paths lead to the culprits. It does no I/O.
package waitfor

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
)

// Kind is what sort of thing a party is.
type Kind string

// The kinds of party.
const (
	Call      Kind = "call"
	Goroutine Kind = "goroutine"
	Process   Kind = "process"
	Thread    Kind = "thread" // of the kubelet or the runtime
	Lock      Kind = "lock"
	Pipe      Kind = "pipe"
	Socket    Kind = "socket" // a connection to a process on the node
	Peer      Kind = "peer"   // an address elsewhere
	Mount     Kind = "mount"
	Device    Kind = "device"
	Cgroup    Kind = "cgroup"
	File      Kind = "file"
	Pod       Kind = "pod"
	Claim     Kind = "claim"
	Workload  Kind = "workload"
	Host      Kind = "node"
	Policy    Kind = "policy" // a quota, a rule of admission or a PodDisruptionBudget
)

// A Key is the same from one inspection to the next. Paths that end in equal keys have one culprit.
type Key struct {
	Kind Kind
	ID   string
	// Start tells a process from a later one with the same PID.
	Start uint64 `json:",omitempty"`
}

// A Verb joins two parties in a sentence.
type Verb string

// The verbs.
const (
	WaitsFor   Verb = "waits for"
	Tries      Verb = "keeps trying"
	BlockedOn  Verb = "is blocked on"
	HeldBy     Verb = "is held by"
	ServedBy   Verb = "is served by"
	RefusedBy  Verb = "is refused by"
	ProvidedBy Verb = "should come from"
)

// Proof is what shows an edge.
type Proof string

// The proofs.
const (
	Kernel Proof = "kernel"
	Stack  Proof = "stack"
	Record Proof = "record"
	// Guess is a wait that the party may be in, such as that of an event loop for one of its connections.
	Guess Proof = "guess"
)

// An Edge leads from a party to one that it waits for.
type Edge struct {
	To    Key
	Verb  Verb
	Proof Proof
}

// State is what is true of a party, worded to follow its name. It is empty for one that only waits.
type State string

// The states. All but the first two are faults.
const (
	Running State = "is running"
	Looping State = "loops"

	Stopped    State = "is stopped by a signal or a debugger"
	Frozen     State = "is frozen"
	Suspended  State = "is suspended"
	Silent     State = "does not answer"
	Refusing   State = "refuses the connection"
	Unresolved State = "does not resolve"
	Absent     State = "is missing"
	NotReady   State = "is not Ready"
	Deadlocked State = "closes the cycle"
)

// UnnamedLoop is the Detail of a Looping party whose turns have run no other program that was seen.
const UnnamedLoop = "a loop"

// Fault reports whether a party in this state holds up all that wait for it.
func (s State) Fault() bool { return s != "" && s != Running && s != Looping }

// A Node is what is known of a party. All its text is safe to print.
type Node struct {
	// Name is that of a program, a function, a file or an address. Detail adds to it, as a filesystem's type does.
	Name, Detail string `json:",omitempty"`
	State        State  `json:",omitempty"`
	// For is how long it has been seen to wait.
	For time.Duration `json:",omitempty"`

	// The rest is for processes, threads and pods.
	PID   int       `json:",omitempty"`
	Owner Owner     `json:",omitzero"`
	Began time.Time `json:",omitzero"`
	// Concurrent is set if it has several threads, and so may be at other work beside the wait.
	Concurrent bool `json:",omitempty"`
	// File and Stack are the operand and the kernel stack of the system call in which it waits.
	File  string   `json:",omitempty"`
	Stack []string `json:",omitempty"`
}

// Owner is the pod or the systemd unit that a process belongs to.
type Owner struct {
	Namespace, Pod, UID, Container, ContainerID, Unit string `json:",omitempty"`
}

// A Source says what a party is, and what it waits for, the likeliest first.
type Source interface {
	Expand(ctx context.Context, k Key) (Node, []Edge, error)
}

// ErrUnknown is a Source's error for a party that it has not come upon.
var ErrUnknown = errors.New("no such party")

// A Vertex is a party, with what its Source said of it.
type Vertex struct {
	Key   Key
	Node  Node
	Edges []Edge `json:",omitempty"`
}

// A Graph is the outcome of a walk. It is a Source too, and so a recording can stand in for the node.
type Graph []Vertex

// Expand implements Source.
func (g Graph) Expand(_ context.Context, k Key) (Node, []Edge, error) {
	if i := slices.IndexFunc(g, func(v Vertex) bool { return v.Key == k }); i >= 0 {
		return g[i].Node, g[i].Edges, nil
	}
	return Node{}, nil, ErrUnknown
}

// Budget is how many parties a walk may expand.
type Budget int

// Walk expands each key once for all roots, the nearest first. It stops at a cycle, at a party that makes progress, at
// its budget, and when ctx ends.
func Walk(ctx context.Context, s Source, roots []Key, b Budget) (g Graph) {
	seen := map[Key]bool{}
	for queue := slices.Clone(roots); len(queue) > 0 && len(g) < int(b) && ctx.Err() == nil; queue = queue[1:] {
		key := queue[0]
		if seen[key] {
			continue
		}
		seen[key] = true
		node, edges, err := s.Expand(ctx, key)
		if err != nil {
			continue // the paths end before it
		}
		if node.State == Running {
			edges = nil
		}
		g = append(g, Vertex{key, node, edges})
		for _, e := range edges {
			queue = append(queue, e.To)
		}
	}
	return g
}

// Lazy is a Source for parties that turn up while others are expanded. It expands each once, however many walks reach it.
type Lazy map[Key]func(context.Context) (Node, []Edge)

// Add says how to expand a party, unless that is known already, and returns its key.
func (l Lazy) Add(k Key, expand func(context.Context) (Node, []Edge)) Key {
	if l[k] == nil {
		l[k] = expand
	}
	return k
}

// Known is Add for a party of which all is known.
func (l Lazy) Known(k Key, n Node, edges ...Edge) Key {
	return l.Add(k, func(context.Context) (Node, []Edge) { return n, edges })
}

// Expand implements Source.
func (l Lazy) Expand(ctx context.Context, k Key) (Node, []Edge, error) {
	if l[k] == nil {
		return Node{}, nil, ErrUnknown
	}
	node, edges := l[k](ctx)
	delete(l, k)
	l.Known(k, node, edges...)
	return node, edges, nil
}

// A Hop is a party on a path, and the edge that leads to it. The first hop has no Verb and no Proof.
type Hop struct {
	Edge
	Node
}

// A Path is parties of which each waits for the next.
type Path []Hop

// End is the party that must act next.
func (p Path) End() Hop { return p[len(p)-1] }

// Index returns the place of the first party of a kind, or -1.
func (p Path) Index(kind Kind) int {
	return slices.IndexFunc(p, func(h Hop) bool { return h.To.Kind == kind })
}

// Proven reports whether the path rests on no guess.
func (p Path) Proven() bool {
	return !slices.ContainsFunc(p, func(h Hop) bool { return h.Proof == Guess })
}

// Follow extends a path over an edge, and on to the likeliest culprit: a party at fault comes before one that is proven
// to be waited for, and that before any other. If the graph does not have the edge's party, the path stays as it is.
func (g Graph) Follow(p Path, e Edge) Path {
	return (&search{graph: g, done: map[Key]bool{}}).follow(p, e, true)
}

type search struct {
	graph Graph
	// done keeps the search linear where many paths meet.
	done map[Key]bool
}

// follow is told whether each party since the last branch has this one wait, without which a cycle is no deadlock.
func (s *search) follow(p Path, e Edge, unbranched bool) Path {
	node, edges, err := s.graph.Expand(context.Background(), e.To)
	if err != nil {
		return p
	}
	here := append(slices.Clip(p), Hop{e, node})
	if first := slices.IndexFunc(p, func(h Hop) bool { return h.To == e.To }); first >= 0 {
		if !unbranched || !here[first+1:].Proven() {
			return nil
		}
		here[len(p)].State = Deadlocked
		return here
	}
	if s.done[e.To] {
		return p
	}
	s.done[e.To] = true

	best, cycles := here, 0
	for _, next := range s.forClient(here, edges) {
		switch onward := s.follow(here, next, len(edges) == 1 && (unbranched || e.Verb == HeldBy)); {
		case onward == nil:
			cycles++
		// A server's connection that is idle, for all that can be seen, is one that it keeps for other work.
		case len(onward) == len(here), here.serves() && next.Proof == Guess && next.To.Kind != Process && !onward.End().State.Fault():
		case len(best) == len(here), onward[len(here):].weight() > best[len(here):].weight():
			best = onward
		}
	}
	if cycles > 0 && cycles == len(edges) && e.To.Kind != Process {
		return nil // a pipe or a lock that only leads back says nothing
	}
	return best
}

// serves reports whether the path's last party may have other work beside that which the one before waits for.
func (p Path) serves() bool {
	return p.End().Verb == ServedBy || p.End().Verb == HeldBy && p.End().Concurrent
}

// forClient keeps, of a server's children, only the first that it has started since its client began to wait. That is
// a guess if there are several.
func (s *search) forClient(p Path, edges []Edge) (kept []Edge) {
	if server := p.End(); server.Verb != ServedBy || server.To.Kind != Process {
		return edges
	}
	var since, first time.Time
	for _, waiter := range p[:len(p)-1] {
		since = cmp.Or(waiter.Began, since)
	}
	var child []Edge
	for _, e := range edges {
		switch node, _, _ := s.graph.Expand(context.Background(), e.To); {
		case e.To.Kind != Process, e.Proof != Guess && !p.End().Concurrent:
			kept = append(kept, e)
		case node.Began.Before(since):
		case child == nil:
			child, first = []Edge{e}, node.Began
		default:
			if child[0].Proof = Guess; node.Began.Before(first) {
				child[0].To, first = e.To, node.Began
			}
		}
	}
	return append(child, kept...)
}

func (p Path) weight() int {
	switch {
	case slices.ContainsFunc(p, func(h Hop) bool { return h.State.Fault() }):
		return 2
	case slices.ContainsFunc(p, func(h Hop) bool { return h.To.Kind != Process && h.Proof != Guess }):
		return 1
	}
	return 0
}

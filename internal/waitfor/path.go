package waitfor

import (
	"cmp"
	"context"
	"slices"
	"time"
)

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

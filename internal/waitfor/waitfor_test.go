package waitfor

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"
)

// graphOf reads lines such as "a: b ?lock:x". A party is a process unless it names a kind, and a question mark makes its
// edge a guess. After the colon, "=stopped", "=running", "=threads" and "=old" say what the party itself is.
func graphOf(lines ...string) (g Graph) {
	keyOf := func(name string) Key {
		if kind, id, found := strings.Cut(name, ":"); found {
			return Key{Kind: Kind(kind), ID: id}
		}
		return Key{Kind: Process, ID: name}
	}
	for i, line := range lines {
		name, rest, _ := strings.Cut(line+" ", ": ")
		v := Vertex{Key: keyOf(name)}
		if v.Key.Kind == Process {
			v.Node.Began = time.Unix(int64(100+i), 0)
		}
		for _, word := range strings.Fields(rest) {
			e := Edge{To: keyOf(strings.TrimPrefix(word, "?")), Verb: WaitsFor, Proof: Kernel}
			if word[0] == '?' {
				e.Proof = Guess
			}
			switch {
			case word == "=stopped":
				v.Node.State = Stopped
			case word == "=running":
				v.Node.State = Running
			case word == "=threads":
				v.Node.Concurrent = true
			case word == "=old":
				v.Node.Began = time.Unix(1, 0)
			case v.Key.Kind == Socket:
				e.Verb = ServedBy
			case v.Key.Kind != Process:
				e.Verb = HeldBy
			}
			if word[0] != '=' {
				v.Edges = append(v.Edges, e)
			}
		}
		g = append(g, v)
	}
	return g
}

func TestPathLeadsToTheLikeliestCulprit(t *testing.T) {
	for name, c := range map[string]struct {
		graph Graph
		want  string
	}{
		"a lock's holder is asked in turn":  {graphOf("a: lock:x", "lock:x: b", "b: pipe:p", "pipe:p: c", "c:"), "a x b p c"},
		"the first child":                   {graphOf("a: b c", "b:", "c: d", "d:"), "a b"},
		"a proven wait before none":         {graphOf("a: b c", "b:", "c: lock:x", "lock:x:"), "a c x"},
		"a fault before a proven wait":      {graphOf("a: b c", "b: lock:x", "lock:x:", "c: =stopped"), "a c!"},
		"a party that gets on ends it":      {graphOf("a: lock:x", "lock:x: b", "b: =running c", "c: =stopped"), "a x b"},
		"a cycle":                           {graphOf("a: lock:x", "lock:x: b", "b: lock:y", "lock:y: a"), "a x b y a!"},
		"a cycle further on":                {graphOf("r: a s", "s:", "a: lock:x", "lock:x: b", "b: lock:y", "lock:y: a"), "r a x b y a!"},
		"a cycle over a guess is none":      {graphOf("a: ?b", "b: pipe:p", "pipe:p: a"), "a ?b"},
		"nor is one that has a way out":     {graphOf("a: b c", "b: pipe:p", "pipe:p: a", "c:"), "a b"},
		"a server's old child":              {graphOf("a: socket:s", "socket:s: b", "b: =threads c", "c: =old =stopped"), "a s b"},
		"a server's new child":              {graphOf("a: socket:s", "socket:s: b", "b: =threads c d", "c:", "d: =old"), "a s b c"},
		"one of a server's new children":    {graphOf("a: socket:s", "socket:s: b", "b: =threads d c", "c:", "d: =stopped"), "a s b ?c"},
		"a server that can do nothing else": {graphOf("a: socket:s", "socket:s: b", "b: c", "c: =old"), "a s b c"},
		"a server's idle connection":        {graphOf("a: socket:s", "socket:s: b", "b: ?socket:t", "socket:t: c", "c:"), "a s b"},
		"a server's connection to a fault":  {graphOf("a: socket:s", "socket:s: b", "b: ?socket:t", "socket:t: c", "c: =stopped"), "a s b ?t c!"},
		"a party that is gone":              {graphOf("a: b"), "a"},
	} {
		root := c.graph[0].Key
		var got []string
		for _, h := range Walk(t.Context(), c.graph, []Key{root}, 100).Follow(nil, Edge{To: root}) {
			got = append(got, map[bool]string{true: "?"}[h.Proof == Guess]+h.To.ID+map[bool]string{true: "!"}[h.State.Fault()])
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestEachPartyIsExpandedOnceAndWithinTheBudget(t *testing.T) {
	source, expanded := Lazy{}, 0
	var endless func(id string) Key
	endless = func(id string) Key {
		return source.Add(Key{ID: id}, func(context.Context) (Node, []Edge) {
			expanded++
			return Node{}, []Edge{{To: endless(id + "'")}, {To: Key{ID: "shared"}}}
		})
	}
	roots := []Key{endless("a"), endless("b"), endless("a")}
	first, again := Walk(t.Context(), source, roots, 10), Walk(t.Context(), source, roots, 10)
	if len(first) != 10 || expanded != 10 || !slices.EqualFunc(first, again, func(a, b Vertex) bool { return a.Key == b.Key }) {
		t.Errorf("%d parties were expanded for %+v", expanded, first)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if g := Walk(ended, source, roots, 10); len(g) > 0 {
		t.Errorf("a walk with no time found %+v", g)
	}
}

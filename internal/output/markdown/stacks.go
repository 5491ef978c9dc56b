package markdown

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// These bound the stacks of one program.
const (
	maxStacks = 400
	maxFrames = 50
	maxIDs    = 5
)

// Stacks are the goroutines of one program that were waiting.
type Stacks struct {
	Of         evidence.ProcessRef
	Goroutines []evidence.Goroutine
}

// write has each distinct stack once. The deepest come first: a goroutine that only waits for work is shallow.
func (s Stacks) write(w io.Writer) {
	type stack struct{ wait, frames string }
	ids := map[stack][]string{}
	for _, g := range s.Goroutines {
		key := stack{safetext.Name(g.Wait), framesOf(g)}
		ids[key] = append(ids[key], strconv.FormatUint(g.ID, 10))
	}
	stacks := slices.SortedFunc(maps.Keys(ids), func(a, b stack) int {
		return cmp.Or(strings.Count(b.frames, "\n")-strings.Count(a.frames, "\n"), strings.Compare(a.frames, b.frames), strings.Compare(a.wait, b.wait))
	})
	fmt.Fprintf(w, "%s: %d goroutines wait, with %d distinct stacks\n", safetext.Name(s.Of.String()), len(s.Goroutines), len(stacks))
	for _, key := range stacks[:min(len(stacks), maxStacks)] {
		fmt.Fprintf(w, "\ngoroutine %s [%s]\n%s", safetext.Some(ids[key], maxIDs), key.wait, key.frames)
	}
	if more := len(stacks) - maxStacks; more > 0 {
		fmt.Fprintf(w, "\nshallower stacks left out: %d\n", more)
	}
}

// framesOf leaves out the frames of Go's runtime, which say no more than the goroutine's state.
func framesOf(g evidence.Goroutine) string {
	frames := slices.DeleteFunc(slices.Clone(g.Frames), func(f evidence.Frame) bool { return f.Package() == "runtime" })
	var b strings.Builder
	for _, f := range frames[:min(len(frames), maxFrames)] {
		b.WriteString("  " + safetext.Name(f.Short()) + "\n")
	}
	if more := len(frames) - maxFrames; more > 0 {
		fmt.Fprintf(&b, "  and %d frames more\n", more)
	}
	return cmp.Or(b.String(), "  (Go's runtime)\n")
}

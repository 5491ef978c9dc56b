// Package markdown writes a bug report. It does no I/O.
//
// Headings and prose are constants. All else stands in indented code blocks, which no text can end: unlike a fence,
// they have no closing marker.
package markdown

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// Report is what was gathered on a node. A part that is zero is left out, and Missing says why.
type Report struct {
	Time     time.Time
	Missing  []Missing
	Platform Platform
	// Doctor is the output of crilens doctor.
	Doctor string
	Status *view.Status
	// Pods are verbose explanations.
	Pods    []view.Explanation
	History *view.History
	Stacks  []Stacks

	anonymized bool
}

// Missing is a part that could not be got.
type Missing struct{ What, Why string }

// Platform says what runs on the node. It has no names or addresses.
type Platform struct {
	// Command is the version of the crilens that writes the report, and Running that of the node's, with its mode.
	Command, Running                            string
	Kubelet, KubeletUnit, Runtime               string
	OS, Kernel, Machine, Cgroups, CloudProvider string
}

// Markdown returns the document.
func (r Report) Markdown() string {
	var d document
	d.add("# crilens report")
	d.add("Written at " + r.Time.UTC().Format(time.DateTime) + " UTC.")
	if r.anonymized {
		d.add("Names and addresses are replaced with aliases such as POD-1, which mean the same throughout this file.")
	}
	if len(r.Missing) > 0 {
		d.section("## Missing", func(w io.Writer) {
			for _, m := range r.Missing {
				fmt.Fprintln(w, m)
			}
		})
	}
	d.section("## Versions and platform", r.Platform.write)
	if r.Doctor != "" {
		d.section("## Doctor", func(w io.Writer) { fmt.Fprint(w, r.Doctor) })
	}
	// A screen fails only if its writer does.
	if r.Status != nil {
		d.section("## Status", func(w io.Writer) { _ = terminal.Screen{Out: w}.Status(*r.Status) })
	}
	for _, pod := range r.Pods {
		d.section("## Cause, evidence and timeline", func(w io.Writer) { _ = terminal.Screen{Out: w}.Explain(pod, true) })
	}
	if r.History != nil {
		d.section("## Recent history", func(w io.Writer) { _ = terminal.Screen{Out: w}.History(*r.History) })
	}
	for _, stacks := range r.Stacks {
		d.section("## Goroutine stacks", stacks.write)
	}
	return d.String()
}

func (m Missing) String() string { return safetext.Message(m.What + ": " + m.Why) }

func (p Platform) write(w io.Writer) {
	for _, row := range []struct{ label, value string }{
		{"this command", p.Command}, {"running crilens", p.Running},
		{"kubelet", p.Kubelet}, {"kubelet's unit", p.KubeletUnit}, {"runtime", p.Runtime},
		{"system", p.OS}, {"kernel", p.Kernel}, {"machine", p.Machine}, {"cgroups", p.Cgroups}, {"cloud provider", p.CloudProvider},
	} {
		fmt.Fprintf(w, "%-16s %s\n", row.label, safetext.Name(cmp.Or(row.value, "-")))
	}
}

type document struct{ strings.Builder }

// add takes Markdown, and so nothing that came from the node.
func (d *document) add(markdown string) {
	if d.Len() > 0 {
		d.WriteString("\n")
	}
	d.WriteString(markdown + "\n")
}

// section adds a heading, and a code block with whatever write writes.
func (d *document) section(heading string, write func(io.Writer)) {
	const maxLine = 8 * safetext.MaxMessage
	var text strings.Builder
	write(&text)
	d.add(heading + "\n")
	for line := range strings.SplitSeq(strings.TrimRight(text.String(), "\n"), "\n") {
		// Line takes out the carriage return, which also ends a line of Markdown.
		d.WriteString(strings.TrimRight("    "+safetext.Line(line, maxLine), " ") + "\n")
	}
}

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

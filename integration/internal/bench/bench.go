// Package bench measures what crilens costs, against its targets. docs/performance.md has the method and the figures.
package bench

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/crilens/crilens/integration/internal/lab"
)

// part is a group of rows that can be measured by itself.
type part string

const (
	calls    part = "calls"
	crowd    part = "crowd"
	ready    part = "ready"
	start    part = "start"
	ordinary part = "ordinary"
	stuck    part = "stuck"
	tenfold  part = "tenfold"
	hang     part = "hang"
	commands part = "commands"
)

var parts = []part{calls, crowd, ready, start, ordinary, stuck, tenfold, hang, commands}

type settings struct {
	parts                       []part
	modes                       []mode
	rounds, pods, pairs, starts int
	ordinary, stuck             time.Duration
}

func (s settings) wants(some ...part) bool {
	return slices.ContainsFunc(some, func(p part) bool { return slices.Contains(s.parts, p) })
}

func parse(t lab.T, args []string) (s settings) {
	s.modes = modes
	flags := flag.NewFlagSet(fmt.Sprint("lab bench [FLAG...] ", parts), flag.ExitOnError)
	flags.IntVar(&s.rounds, "rounds", 200, "calls, crowd: turns that each proxy gets at each kind of call")
	flags.IntVar(&s.pods, "pods", 110, "pods on the real node")
	flags.IntVar(&s.pairs, "pairs", 4, "ready: fresh nodes without crilens, and as many with it")
	flags.IntVar(&s.starts, "starts", 3, "start: how often the pods are started")
	flags.DurationVar(&s.ordinary, "ordinary", 3*time.Minute, "ordinary: how long the node is watched")
	flags.DurationVar(&s.stuck, "stuck", 10*time.Minute, "stuck: how long the pods are stuck")
	flags.Func("mode", "start, ordinary, stuck, tenfold: only in this `mode`, proxy or observe", func(name string) error {
		if s.modes = []mode{mode(name)}; !slices.Contains(modes, s.modes[0]) {
			return fmt.Errorf("the modes are %v", modes)
		}
		return nil
	})
	_ = flags.Parse(args) // it exits on an error
	if min(s.pods, s.pairs, s.starts) < 1 || s.rounds < batches || s.ordinary < window || s.stuck < 4*window {
		t.Fatalf("bench needs counts above zero, and at least -rounds %d, -ordinary %s and -stuck %s", batches, window, 4*window)
	}
	for _, name := range flags.Args() {
		if s.parts = append(s.parts, part(name)); !slices.Contains(parts, part(name)) {
			t.Fatalf("bench has the parts %v, not %q; flags go before them", parts, name)
		}
	}
	if s.parts == nil {
		s.parts = parts
	}
	return s
}

// Run takes the measurements that args name, or all, and fails t if a target is missed.
func Run(t lab.T, args []string) {
	s := parse(t, args)
	var targets []target
	defer func() { report(t, targets) }() // also what was measured before a failure
	if s.wants(calls, crowd) {
		within(t, func(t lab.T) { targets = append(targets, measureCalls(t, s)...) })
	}
	if s.wants(ready) {
		targets = append(targets, measureReady(t, s))
	}
	for _, m := range s.modes {
		if s.wants(start, ordinary, stuck, tenfold) {
			within(t, func(t lab.T) { targets = append(targets, measureNode(t, s, m)...) })
		}
		if s.wants(hang) {
			within(t, func(t lab.T) { targets = append(targets, measureHang(t, s, m)) })
		}
	}
	if s.wants(commands) {
		within(t, func(t lab.T) { targets = append(targets, measureCommands(t, s)...) })
	}
}

// report prints rows of the table in docs/performance.md.
func report(t lab.T, targets []target) {
	fmt.Print("\n| measure | against | at most | measured (95% interval) | verdict |\n|---|---|---|---|---|\n")
	for _, g := range targets {
		fmt.Printf("| %s | %s | %.2f× | %s | %s |\n", g.measure, g.against, g.limit, g.estimate, g.verdict())
		if g.verdict() == missed {
			defer t.Errorf("missed the target for %s", g.measure)
		}
	}
}

func printTable(rows [][]string) {
	fmt.Println()
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush()
}

func check(t lab.T, err error, doing string) {
	if err != nil {
		t.Fatalf("%s: %v", doing, err)
	}
}

// scope ends what one measurement started before the next begins.
type scope struct {
	lab.T
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func within(t lab.T, work func(lab.T)) {
	s := &scope{T: t}
	defer func() {
		for _, cleanup := range slices.Backward(s.cleanups) {
			cleanup()
		}
	}()
	work(s)
}

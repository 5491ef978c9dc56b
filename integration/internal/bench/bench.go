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

type settings struct {
	rounds, pods, pairs int
	rest                time.Duration
}

// Run takes the measurements that args name, or all, and fails t if a target is missed.
func Run(t lab.T, args []string) {
	var s settings
	flags := flag.NewFlagSet("lab bench [FLAG...] [calls] [start] [rest]", flag.ExitOnError)
	flags.IntVar(&s.rounds, "rounds", 200, "turns that each proxy gets at each kind of call")
	flags.IntVar(&s.pods, "pods", 110, "pods on the real node")
	flags.IntVar(&s.pairs, "pairs", 4, "starts of the pods, directly and as often through crilens")
	flags.DurationVar(&s.rest, "rest", 2*time.Minute, "how long the node is watched at rest")
	_ = flags.Parse(args) // it exits on an error
	if min(s.rounds, s.pods, s.pairs) < 1 || s.rest <= 0 {
		t.Fatalf("each flag of bench must be above zero")
	}

	parts := map[string]func(lab.T, settings) []target{"calls": measureCalls, "start": measureStarts, "rest": measureRest}
	names := flags.Args()
	if len(names) == 0 {
		names = []string{"calls", "start", "rest"}
	}
	if i := slices.IndexFunc(names, func(name string) bool { return parts[name] == nil }); i >= 0 {
		t.Fatalf("bench has the parts calls, start and rest, not %q", names[i])
	}
	var targets []target
	for _, name := range names {
		within(t, func(t lab.T) { targets = append(targets, parts[name](t, s)...) })
	}
	report(t, targets)
}

// target is a ratio of crilens to something else in the same run.
type target struct {
	measure, against string
	ratio, limit     float64
	// withinSpread says that the runs themselves differ by more than the two sides do.
	withinSpread bool
}

func report(t lab.T, targets []target) {
	rows := [][]string{{"measure", "crilens", "must reach", "result"}}
	for _, g := range targets {
		result := "pass"
		switch {
		case g.ratio <= g.limit:
		case g.withinSpread:
			result = "pass, within the runs' spread"
		default:
			result = "MISS"
			defer t.Errorf("missed the target for %s", g.measure)
		}
		rows = append(rows, []string{g.measure, fmt.Sprintf("%.3fx", g.ratio), fmt.Sprintf("%.2fx %s", g.limit, g.against), result})
	}
	printTable(rows)
}

func printTable(rows [][]string) {
	fmt.Println()
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush()
}

func median(samples []time.Duration) time.Duration {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func ratio[N time.Duration | int](a, b N) float64 { return float64(a) / float64(b) }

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

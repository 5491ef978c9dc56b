// Package inspect runs the collectors of an inspection, and limits and measures each.
package inspect

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// overrun is how long after its time limit a collector is still waited for, as it may only have lacked a processor.
const overrun = 3 * time.Second

// A Collector is one source of evidence. Its methods are never called concurrently.
type Collector interface {
	// Gather reads, and changes nothing, not even in. It returns what it has when ctx ends. add, if not nil, writes that
	// into the inspection. An error says that some evidence is missing. All collectors of an inspection share the view.
	Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error)
}

// A closer is a collector that keeps something open between inspections.
type closer interface{ Close() }

// An elastic collector works rather than waits, so on a slow node more time gets it more evidence. It is given twice as long
// as it last took, from the stage's limit up to MaxTime.
type elastic interface{ MaxTime() time.Duration }

// Named is a collector with the name that metrics and doctor give it.
type Named struct {
	Name string
	Collector
}

// A Stage is collectors that run side by side. They see what earlier stages have added.
type Stage struct {
	Limit      time.Duration
	Collectors []Named
}

// Runner runs one inspection at a time. Only Blocked may be called beside Run.
type Runner struct {
	fs      proc.FS
	stages  []Stage
	runs    map[string]*run
	measure func(collector string, took time.Duration, failed bool)
}

type run struct {
	try.One[gathered]
	// limit is for the latest Gather.
	limit time.Duration
}

// start begins the collector's next Gather, unless the last one is outstanding.
func (r *run) start(ctx context.Context, co Collector, limit time.Duration, view *proc.View, in evidence.Inspection) bool {
	if e, ok := co.(elastic); ok {
		_, ended := r.Latest()
		limit = max(limit, min(2*ended.Sub(r.Began()), e.MaxTime()))
	}
	r.limit = limit
	deadline := time.Now().Add(limit)
	return r.Start(nil, func() (g gathered) {
		ctx, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		g.add, g.err = co.Gather(ctx, view, in)
		return g
	})
}

type gathered struct {
	add func(*evidence.Inspection)
	err error
}

// NewRunner returns a runner that reads the node through fs, and calls measure after each run of a collector.
func NewRunner(fs proc.FS, measure func(collector string, took time.Duration, failed bool), stages ...Stage) *Runner {
	r := &Runner{fs: fs, stages: stages, runs: map[string]*run{}, measure: measure}
	for _, co := range r.collectors() {
		r.runs[co.Name] = &run{}
	}
	return r
}

func (r *Runner) collectors() (all []Named) {
	for _, stage := range r.stages {
		all = append(all, stage.Collectors...)
	}
	return all
}

// Run fills in the inspection, and returns the CPU time that the process took meanwhile.
func (r *Runner) Run(ctx context.Context, in *evidence.Inspection) (cost time.Duration) {
	before, view := cpuTime(), r.fs.View()
	for _, stage := range r.stages {
		r.runStage(ctx, stage, view, in)
	}
	in.Node.Now = time.Now()
	return cpuTime() - before
}

func (r *Runner) runStage(ctx context.Context, stage Stage, view *proc.View, in *evidence.Inspection) {
	in.Node.Now = time.Now()
	// A collector may outlive the inspection and still be reading, so it gets a copy.
	own := evidence.Inspection{Node: new(*in.Node), Steps: slices.Clone(in.Steps), Unready: in.Unready}
	for i := range own.Steps {
		own.Steps[i].Node = own.Node
	}
	var started []string
	var longest time.Duration
	for _, co := range stage.Collectors {
		if run := r.runs[co.Name]; run.start(ctx, co.Collector, stage.Limit, view, own) {
			started, longest = append(started, co.Name), max(longest, run.limit)
		} else {
			r.measure(co.Name, 0, true)
		}
	}
	waiting, cancel := context.WithTimeout(ctx, longest+overrun)
	defer cancel()
	for _, name := range started {
		run := r.runs[name]
		if !run.Wait(waiting) {
			r.measure(name, time.Since(run.Began()), true)
			continue
		}
		g, ended := run.Latest()
		if g.add != nil {
			g.add(in)
		}
		took := ended.Sub(run.Began())
		r.measure(name, took, g.err != nil || took >= run.limit)
	}
}

// Blocked returns, by collector, since when a read has been outstanding.
func (r *Runner) Blocked() map[string]time.Time {
	blocked := map[string]time.Time{}
	for _, co := range r.collectors() {
		since := r.runs[co.Name].BlockedSince()
		if b, ok := co.Collector.(try.Blocker); ok {
			since = try.Oldest(r.runs[co.Name], b)
		}
		if !since.IsZero() {
			blocked[co.Name] = since
		}
	}
	return blocked
}

// Close closes the collectors, but for one that has not returned.
func (r *Runner) Close() {
	for _, co := range r.collectors() {
		if c, ok := co.Collector.(closer); ok && !r.runs[co.Name].Outstanding() {
			c.Close()
		}
	}
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // It fails only for an unknown clock.
	return time.Duration(used.Nano())
}

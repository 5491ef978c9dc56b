// Package inspect runs the collectors of an inspection, and limits and measures each.
package inspect

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/goroutines"
	"github.com/crilens/crilens/internal/node/host"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/logs"
	"github.com/crilens/crilens/internal/node/plugins"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/pulls"
	"github.com/crilens/crilens/internal/node/resources"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/node/volumes"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// overrun is how long after its time limit a collector is still waited for, as it may only have lacked a processor.
const overrun = 3 * time.Second

// A Collector is one source of evidence. Its methods are never called concurrently.
type Collector interface {
	// Gather reads, and changes nothing, not even in. It returns what it has when ctx ends. add, if not nil, writes that
	// into the inspection. An error says that some evidence is missing. All collectors of an inspection share the view.
	// add does no I/O, and is not called beside Gather unless the collector runs in the background.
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
	stages  [][]*run
	measure func(collector string, took time.Duration, failed bool)
}

// A run is a collector with its latest Gather.
type run struct {
	Named
	try.One[gathered]
	// limit is for that Gather. It is the stage's, but for an elastic collector.
	stageLimit, limit time.Duration
}

// start begins the collector's next Gather, unless the last one is outstanding.
func (r *run) start(ctx context.Context, view *proc.View, in evidence.Inspection) bool {
	if e, ok := r.Collector.(elastic); ok {
		_, ended := r.Latest()
		r.limit = max(r.stageLimit, min(2*ended.Sub(r.Began()), e.MaxTime()))
	}
	deadline := time.Now().Add(r.limit)
	return r.Start(nil, func() (g gathered) {
		ctx, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		g.add, g.err = r.Gather(ctx, view, in)
		return g
	})
}

type gathered struct {
	add func(*evidence.Inspection)
	err error
}

// NewRunner returns a runner that reads the node through fs, and calls measure after each run of a collector.
func NewRunner(fs proc.FS, measure func(collector string, took time.Duration, failed bool), stages ...Stage) *Runner {
	r := &Runner{fs: fs, stages: make([][]*run, len(stages)), measure: measure}
	for i, stage := range stages {
		for _, co := range stage.Collectors {
			r.stages[i] = append(r.stages[i], &run{Named: co, stageLimit: stage.Limit, limit: stage.Limit})
		}
	}
	return r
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

func (r *Runner) runStage(ctx context.Context, stage []*run, view *proc.View, in *evidence.Inspection) {
	in.Node.Now = time.Now()
	// A collector may outlive the inspection and still be reading, so it gets a copy.
	own := evidence.Inspection{Node: new(*in.Node), Steps: slices.Clone(in.Steps), Unready: in.Unready}
	for i := range own.Steps {
		own.Steps[i].Node = own.Node
	}
	var started []*run
	var longest time.Duration
	for _, run := range stage {
		if run.start(ctx, view, own) {
			started, longest = append(started, run), max(longest, run.limit)
		} else {
			r.measure(run.Name, 0, true)
		}
	}
	waiting, cancel := context.WithTimeout(ctx, longest+overrun)
	defer cancel()
	for _, run := range started {
		if !run.Wait(waiting) {
			r.measure(run.Name, time.Since(run.Began()), true)
			continue
		}
		g, ended := run.Latest()
		if g.add != nil {
			g.add(in)
		}
		took := ended.Sub(run.Began())
		r.measure(run.Name, took, g.err != nil || took >= run.limit)
	}
}

// Blocked returns, by collector, since when a read has been outstanding.
func (r *Runner) Blocked() map[string]time.Time {
	blocked := map[string]time.Time{}
	for _, run := range slices.Concat(r.stages...) {
		since := run.BlockedSince()
		if b, ok := run.Collector.(try.Blocker); ok {
			since = try.Oldest(run, b)
		}
		if !since.IsZero() {
			blocked[run.Name] = since
		}
	}
	return blocked
}

// Close closes the collectors, but for one that has not returned.
func (r *Runner) Close() {
	for _, run := range slices.Concat(r.stages...) {
		if c, ok := run.Collector.(closer); ok && !run.Outstanding() {
			c.Close()
		}
	}
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // It fails only for an unknown clock.
	return time.Duration(used.Nano())
}

// staleAfter is how long a background collector's evidence stands in for later evidence that has not come.
const staleAfter = 15 * time.Second

// A background collector does not watch its time, as any of its reads can block. Its latest evidence serves until it
// has more, so that must go by pods and not by the order of the steps.
type background struct {
	try.One[gathered]
	inner Collector
	// gap is the least time from one costly Gather to the next. One that adds nothing has cost nothing.
	gap time.Duration
}

func inBackground(gap time.Duration, co Collector) Collector { return &background{inner: co, gap: gap} }

// Gather implements Collector.
func (b *background) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if last, ended := b.Latest(); last.add == nil || time.Since(ended) >= b.gap {
		b.Start(nil, func() (g gathered) {
			g.add, g.err = b.inner.Gather(ctx, view, in)
			return g
		})
	}
	b.Wait(ctx)
	if last, ended := b.Latest(); time.Since(ended) <= staleAfter {
		return last.add, last.err
	}
	return nil, errors.New("it has not ended in time")
}

// Each stage has a part of the inspection's time.
const (
	listLimit, stackLimit = 400 * time.Millisecond, 500 * time.Millisecond
	readLimit             = (evidence.InspectionLimit - listLimit - stackLimit) / 2
)

// searchGap spaces the collectors that search all processes, or connect to each plugin.
const searchGap = 5 * time.Second

// Stages has all the collectors. The first stage lists what the node should have, the second reads how that is doing, and
// the third looks into the processes that the second has found. The last needs their stacks to tell whose a pull is,
// and the logs for the paths that are busy.
// What a collector has left outstanding ends with ctx.
func Stages(ctx context.Context, cfg *config.Config, api volumes.API, nodeLease kubelet.LeaseLookup) []Stage {
	return []Stage{
		{listLimit, []Named{
			{"runtime", cri.New(cfg.RuntimeEndpoint)},
			{"snapshotters", plugins.NewSnapshotters(cfg.RuntimeEndpoint)},
			{"nri", inBackground(searchGap, &plugins.NRI{Endpoint: cfg.RuntimeEndpoint})},
			{"lease", &kubelet.LeaseCollector{Lookup: nodeLease}},
			{"credential-providers", inBackground(0, &plugins.Credentials{})},
			{"device-plugins", inBackground(2*searchGap, plugins.Devices{})},
			{"claims", volumes.NewClaims(api)},
			{"drivers", inBackground(0, &plugins.Drivers{})},
		}},
		{readLimit, []Named{
			{"processes", host.New(ctx)},
			{"ports", host.NewPorts()},
			{"volumes", volumes.New(ctx)},
			{"limits", inBackground(0, &resources.Limits{})},
			{"systemd", host.NewSystemd(ctx)},
		}},
		{stackLimit, []Named{
			{"goroutines", goroutines.New(cfg.Probes.Goroutines)},
			{"resources", resources.New()},
			{"logs", logs.New(cfg.Probes.Logs)},
		}},
		{readLimit, []Named{
			{"pulls", pulls.New(cfg.RuntimeEndpoint, cmp.Or(cfg.ImageEndpoint, cfg.RuntimeEndpoint))},
			{"busy-mounts", inBackground(searchGap, volumes.Busy{})},
		}},
	}
}

// Package bugreport gathers what goes into a bug report, on a node where anything may hang.
package bugreport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install/doctor"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/markdown"
	"github.com/crilens/crilens/internal/view"
)

const (
	// gatherLimit has room for a crilens that does not answer, and then a snapshot with an API server that does not.
	gatherLimit = 22 * time.Second
	// askLimit bounds a question that others wait for.
	askLimit = 4 * time.Second

	historyAge   = 24 * time.Hour
	historySteps = 100
)

// Options configure Gather.
type Options struct {
	// Pod is empty for the pods that are worst off.
	Pod       string
	Anonymize bool
	// Version describes this program.
	Version string
	// Load returns the configuration. If the file is broken and the defaults stand in for it, broken says how.
	Load func() (cfg *config.Config, broken, err error)
	// AddHistory adds the history of a pod to the node's answer, or answers from it if the node could not.
	AddHistory func(ctx context.Context, dir, pod string, e view.Explanation, nodeErr error) (view.Explanation, error)
}

// A gatherer reads the parts concurrently, each into fields of its own. All I/O goes through within.
type gatherer struct {
	Options
	cfg    *config.Config
	parts  sync.WaitGroup
	report markdown.Report
	known  markdown.Known

	mu sync.Mutex // for report.Missing
}

// Gather returns within gatherLimit, and leaves behind the reads that hang. It fails only for wrong input. With a
// *view.NoSuchPod it still returns the report, since the missing pod may be the bug.
func Gather(ctx context.Context, o Options) (markdown.Report, error) {
	ctx, cancel := context.WithTimeout(ctx, gatherLimit)
	defer cancel()
	g := &gatherer{Options: o, report: markdown.Report{Time: time.Now(), Platform: markdown.Platform{Command: o.Version}}}
	broken, err := g.load(ctx)
	if err != nil {
		return markdown.Report{}, err
	}
	g.parts.Go(func() { g.doctor(ctx, broken) })
	g.parts.Go(func() { g.history(ctx) })
	g.parts.Go(func() { g.system(ctx) })
	g.parts.Go(func() { g.programs(ctx) })
	err = g.answers(ctx)
	g.parts.Wait()
	slices.SortFunc(g.report.Missing, func(a, b markdown.Missing) int { return strings.Compare(a.What, b.What) })
	if o.Anonymize {
		if err != nil { // it quotes the name
			slash := strings.LastIndexByte(o.Pod, '/')
			g.known.Pods = append(g.known.Pods, view.PodRef{Namespace: o.Pod[:max(slash, 0)], Name: o.Pod[slash+1:]})
		}
		g.report.Anonymize(g.known)
	}
	return g.report, err
}

var errLate = errors.New("no answer in time")

// within returns the result of read, or errLate once ctx has ended or limit has passed. As read may outlive the call,
// it must change nothing that the caller uses.
func within[T any](ctx context.Context, limit time.Duration, read func(context.Context) (T, error)) (T, error) {
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	value, ended, err := try.Within(ctx, func() (T, error) { return read(ctx) })
	if !ended || err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w (%s)", errLate, time.Since(began).Round(time.Second))
	}
	return value, err
}

// got reports whether err is nil, and otherwise notes what is missing.
func (g *gatherer) got(what string, err error) bool {
	if err != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.report.Missing = append(g.report.Missing, markdown.Missing{What: what, Why: err.Error()})
	}
	return err == nil
}

func (g *gatherer) load(ctx context.Context) (broken, err error) {
	type loaded struct {
		cfg    *config.Config
		broken error
	}
	l, err := within(ctx, askLimit, func(context.Context) (l loaded, err error) {
		l.cfg, l.broken, err = g.Load()
		return l, err
	})
	if errors.Is(err, errLate) {
		l = loaded{config.Default(), fmt.Errorf("cannot read the configuration: %w", err)}
	} else if err != nil {
		return nil, err
	}
	if g.cfg = l.cfg; !g.got("the configuration, for which the defaults stand in", l.broken) {
		g.cfg.Probes.Goroutines = false // the file may forbid it
	}
	return l.broken, nil
}

func (g *gatherer) doctor(ctx context.Context, configErr error) {
	var err error
	g.report.Doctor, err = within(ctx, gatherLimit, func(ctx context.Context) (string, error) {
		var out strings.Builder
		if err := doctor.Run(ctx, &out, g.cfg, configErr); out.Len() == 0 {
			return "", err
		}
		return out.String(), nil // a check that fails is a result
	})
	g.got("doctor", err)
}

func (g *gatherer) history(ctx context.Context) {
	h, err := within(ctx, gatherLimit, func(ctx context.Context) (view.History, error) {
		return history.Read(ctx, history.Dir(), history.Query{
			Since:  time.Now().Add(-historyAge),
			Status: func() (view.Status, error) { return admin.NewClient(g.cfg.AdminSocket).Status(ctx, false) },
		})
	})
	if !g.got("the history", err) {
		return
	}
	note := fmt.Sprintf("This covers the last %.0f hours.", historyAge.Hours())
	if older := len(h.Steps) - historySteps; older > 0 {
		note += fmt.Sprintf(" Of their %d slow steps the latest are listed; the totals count all.", len(h.Steps))
		h.Steps = h.Steps[older:]
	}
	if g.cfg.History.MaxSize == 0 {
		note += " history.maxSize is 0, so nothing new is recorded."
	}
	h.Notes = append(h.Notes, note)
	g.report.History = &h
}

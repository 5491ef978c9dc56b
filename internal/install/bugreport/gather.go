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
	"github.com/crilens/crilens/internal/observer"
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
	// The stacks are most of a report, and show nothing of a node on which nothing is stuck.
	if st := g.report.Status; st != nil && len(st.NodeCauses) == 0 && !slices.ContainsFunc(st.Pods, func(p view.Pod) bool { return p.OverBudget }) {
		g.report.Stacks = nil
	}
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

// maxPods is how many pods are explained when none is named.
const maxPods = 3

// answers gets the status and the explanations. Its error is for a named pod that neither the node nor the history has.
func (g *gatherer) answers(ctx context.Context) error {
	source, status, nodeErr := g.connect(ctx)
	if g.got("the status", nodeErr) {
		g.report.Status = &status
	}
	if g.Anonymize {
		g.parts.Go(func() {
			all, err := view.Status{}, nodeErr
			if err == nil {
				all, err = ask(ctx, source, true)
			}
			g.got("the list of pods, so some of their names may be left in", err)
			for _, pod := range all.Pods {
				g.known.Pods = append(g.known.Pods, pod.Ref)
			}
		})
	}
	explain := func(pod string) (view.Explanation, error) {
		e, err := view.Explanation{}, nodeErr
		if err == nil {
			e, err = within(ctx, gatherLimit, func(ctx context.Context) (view.Explanation, error) {
				return source.Explain(ctx, pod, view.Detail{Verbose: true})
			})
		}
		return g.AddHistory(ctx, history.Dir(), pod, e, err)
	}
	if g.Pod != "" {
		e, err := explain(g.Pod)
		if g.got("the pod's cause and timeline", err) {
			g.report.Pods = []view.Explanation{e}
		} else if errors.As(err, new(*view.NoSuchPod)) {
			return err
		}
		return nil
	}

	pods := worst(status)
	explained := make([]view.Explanation, len(pods))
	var explaining sync.WaitGroup
	for i, pod := range pods {
		explaining.Go(func() {
			if e, err := explain(pod.Ref.UID); g.got("the cause and timeline of pod "+pod.Ref.String(), err) {
				explained[i] = e
			}
		})
	}
	explaining.Wait()
	g.report.Pods = slices.DeleteFunc(explained, func(e view.Explanation) bool { return e.Ref == view.PodRef{} })
	return nil
}

// worst returns the pod that is worst off for each of the first few causes.
func worst(status view.Status) (pods []view.Pod) {
	for _, pod := range status.Pods {
		if pod.Cause != nil && len(pods) < maxPods && !slices.ContainsFunc(pods, func(p view.Pod) bool { return p.Cause.Code == pod.Cause.Code }) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// connect returns the running crilens or else a snapshot, with its first answer.
func (g *gatherer) connect(ctx context.Context) (source admin.Source, status view.Status, err error) {
	source = admin.NewClient(g.cfg.AdminSocket)
	switch status, err = ask(ctx, source, false); {
	case errors.Is(err, admin.ErrNoAnswer):
		g.got("what the running crilens knows, for which a snapshot stands in", err)
	case !errors.Is(err, admin.ErrNotRunning):
		return source, status, err
	}
	if source, err = within(ctx, gatherLimit, func(context.Context) (admin.Source, error) { return snapshot(ctx, g.cfg) }); err == nil {
		status, err = ask(ctx, source, false)
	}
	return source, status, err
}

func ask(ctx context.Context, source admin.Source, all bool) (view.Status, error) {
	return within(ctx, gatherLimit, func(ctx context.Context) (view.Status, error) { return source.Status(ctx, all) })
}

// snapshot returns a source that answers until ctx ends. Nothing waits for its collectors to stop, as they may hang.
func snapshot(ctx context.Context, cfg *config.Config) (admin.Source, error) {
	ready, ended := make(chan admin.Source), make(chan error, 1)
	go func() {
		ended <- observer.Snapshot(ctx, cfg, func(source admin.Source) error {
			ready <- source
			<-ctx.Done()
			return nil
		})
	}()
	select {
	case source := <-ready:
		return source, nil
	case err := <-ended:
		return nil, err
	}
}

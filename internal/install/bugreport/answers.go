package bugreport

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/view"
)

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

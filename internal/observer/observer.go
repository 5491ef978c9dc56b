// Package observer is the loop that wires the sources, the stages and the reports together.
//
// One goroutine owns all state. Whatever can block (a relay, the API server, a collector, an exporter) has a goroutine of
// its own and talks to the loop through a channel or a queue.
package observer

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/inspect"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/metrics"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/relay/feed"
)

// relayWait is how long the loop waits for a relay before it turns without one.
const relayWait = step.RestPace + time.Second/2

type observer struct {
	Options
	*pipeline
	log *slog.Logger
	// history is nil if none is kept.
	history *history.Writer

	// The sources, and the goroutines that read them.
	sources  sync.WaitGroup
	relays   *feed.Relays
	kubelet  *kubelet.Tracker
	link     *kube.Link
	runner   *inspect.Runner
	results  chan inspection
	inbox    inbox
	requests chan func(now time.Time)

	questions []chan struct{} // they wait for the next inspection to begin
	apiErr    error
	latest    evidence.Node // what the latest inspection found for pods that are in no step
	rest      rest
	resting   bool      // the loop paces itself, and slowly
	checked   time.Time // when the node as a whole last was
}

// newObserver returns one that reports to metrics only.
func newObserver(ctx context.Context, o Options, log *slog.Logger, m *metrics.Metrics) *observer {
	obs := &observer{
		Options: o, log: log, relays: feed.NewRelays(), kubelet: &kubelet.Tracker{},
		pipeline: newPipeline(o.Config, outputs{metrics: m, report: func(decide.Notification) {}, condition: &events.Condition{}, podConditions: events.NewPodConditions()}),
		results:  make(chan inspection, 1), requests: make(chan func(time.Time)), apiErr: kube.ErrConnecting,
	}
	obs.health.Route.Serving, obs.health.Route.Direct = os.Getppid(), o.FeedDir == ""
	obs.timeline.Booted = proc.BootTime()
	obs.kubelet.Find()
	obs.link = kube.NewLink(nodeName(o.Config), func() (kube.Identity, error) {
		return identity(o.Config, obs.kubelet.Latest())
	})
	stages := inspect.Stages(ctx, o.Config, obs.link, func() (evidence.Lease, error) { return obs.link.Lease(ctx) })
	obs.runner = inspect.NewRunner(proc.Node, m.Probe, stages...)
	return obs
}

// snapshot reports whether the observer runs for one command, and has nobody else to tell.
func (o *observer) snapshot() bool { return o.Admin == nil }

// relist has the runtime listed again.
func (o *observer) relist(ctx context.Context) {
	_ = o.do(ctx, func(time.Time) { o.scheduler.Request(decide.Routine) }) // it fails only when the observer stops
}

func (o *observer) run(ctx context.Context) {
	defer o.runner.Close()
	defer o.sources.Wait()
	o.sources.Go(func() { o.kubelet.Follow(ctx, o.Config.RuntimeEndpoint) })
	// The runtime is listed first: the API's news of a pod is misread without knowing what the runtime has of it.
	watchPods := sync.OnceFunc(func() { o.sources.Go(func() { o.link.Run(ctx, podNews{o}) }) })

	silence := time.NewTimer(relayWait)
	defer silence.Stop()
	// With no relay whose reads would turn the loop, it turns at the same pace by itself.
	var pace <-chan time.Time
	if o.health.Route.Direct {
		silence.Stop()
		pace = time.After(0)
	}
	for known := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case read := <-o.relays.Reads:
			known = read.Asked
			o.takeIn(read)
			o.turn(ctx, read.Changes, o.inbox.drain(known), known) // later news waits for the calls before it
			silence.Reset(relayWait)
		case <-silence.C:
			// Advance by one tick, not to the wall clock: if the observer itself was paused, calls must not be blamed for
			// that time.
			known = known.Add(step.Pace)
			o.turn(ctx, nil, o.inbox.drain(time.Now()), known)
			silence.Reset(step.Pace)
		case <-pace:
			now := time.Now()
			o.turn(ctx, nil, o.inbox.drain(now), now)
			pace = try.NextBeat(step.Pace)
			if o.resting = o.mayRest(now) && !o.scheduler.Running(); o.resting {
				pace = try.NextBeat(step.RestPace)
			}
		case result := <-o.results:
			// The timeline gets it in order with the other news, in the turn that the next read brings.
			o.inbox.put(func(at time.Time) { o.inspected(result, at) })
			o.relays.Wake()
			watchPods()
		case request := <-o.requests:
			request(time.Now())
		}
		now := time.Now()
		mayRest := o.mayRest(now)
		o.relays.Rest(mayRest)
		if o.resting && !mayRest {
			o.resting, pace = false, time.After(0)
		}
		o.rest.note(mayRest && o.health.Idle(now), now)
	}
}

func (o *observer) mayRest(now time.Time) bool {
	return !o.scheduler.Requested() && o.health.Steady(now)
}

// takeIn deals with the parts of a read that are not calls.
func (o *observer) takeIn(read feed.Read) {
	for _, tally := range read.Tallies {
		o.metrics.Tally(tally)
	}
	if read.Missed > 0 {
		o.metrics.Dropped(metrics.DroppedCalls, read.Missed)
		o.timeline.Missed()
		o.scheduler.Request(decide.Urgent)
	}
	o.health.Route.Note(read.Relay, read.Peers, read.Relist, read.Gone)
	o.kubelet.Prefer(o.health.Route.Peers())
}

// turn brings the timeline up to the present, and acts on it. Steps are judged as of known, the time up to which the
// ends of calls have been heard of, so that an observer which is late blames no call for it.
func (o *observer) turn(ctx context.Context, changes []step.Change, news []news, known time.Time) {
	now := time.Now()
	for _, n := range o.health.Route.Follow(o.kubelet.Latest().PID, o.kubelet.Dialled(), o.Installing, o.timeline, now) {
		o.report(n)
	}
	o.followAPI()
	o.timeline.PullLimit = o.kubelet.Latest().PullLimit
	o.timeline.SetSources(timeline.Sources{Calls: o.health.Route.Proxied(now), API: o.apiErr == nil})

	// The relay is read a moment after the fact, so its calls are put back in order with the other news.
	for _, change := range o.timeline.WithSavedCalls(changes) {
		for len(news) > 0 && news[0].at.Before(change.At) {
			news[0].apply()
			news = news[1:]
		}
		o.timeline.Apply(change)
	}
	for _, n := range news {
		n.apply()
	}
	o.timeline.Advance(now)

	o.act(o.relays.Cut, known)
	o.inspect(ctx, now)
	if first := o.checked.IsZero(); now.Sub(o.checked) > step.RestPace-step.Pace/2 {
		o.checked = now
		o.checkNode(o.Options, now)
		o.saveIfDue(o.log, now)
		if first && o.Ready != nil {
			o.Ready()
		}
	}
}

func (o *observer) followAPI() {
	_, err := o.link.Client()
	switch {
	case err == nil && o.apiErr != nil:
		o.log.Info("watching the node's pods", "node", o.link.Node())
	case err != nil && !errors.Is(err, kube.ErrConnecting) && (o.apiErr == nil || errors.Is(o.apiErr, kube.ErrConnecting)):
		o.log.Warn("no API server for now; events go to this log, and are written when it is there", "error", err)
	}
	o.apiErr = err
}

// do runs f on the loop.
func (o *observer) do(ctx context.Context, f func(now time.Time)) error {
	done := make(chan struct{})
	select {
	case o.requests <- func(now time.Time) { f(now); close(done) }:
		<-done
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

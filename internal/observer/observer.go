// Package observer is the loop that owns the timelines and joins them to the feed, the probes and the reports.
//
// One goroutine owns all state. Whatever can block (a relay, the API server, a probe, a collector) has a goroutine of
// its own and talks to the loop through a channel or a queue.
package observer

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/apiserver"
	"github.com/crilens/crilens/internal/feed"
	"github.com/crilens/crilens/internal/report/events"
	"github.com/crilens/crilens/internal/report/metrics"
	"github.com/crilens/crilens/internal/timeline"
	"github.com/crilens/crilens/tracing"
)

const (
	// pace is how often a relay is read, and with that how often the loop turns.
	pace = 200 * time.Millisecond
	// relayWait is how long the loop waits for a relay before it turns without one.
	relayWait = restPace + time.Second/2
	// stuckLook is how long a look may take before the observer gives up on itself.
	stuckLook = time.Minute
)

type observer struct {
	Options
	log *slog.Logger

	// The sources.
	relays   *relays
	kubelets *kubelets
	link     *apiserver.Link
	inbox    inbox
	looker   *looker
	requests chan func(now time.Time)

	// The reports. In a snapshot they lead nowhere.
	metrics   *metrics.Metrics
	spans     *tracing.Exporter
	report    func(events.Notice)
	condition events.Condition

	// What the loop owns.
	timeline *timeline.Timeline
	alarms   map[*timeline.Clock]*alarm
	route    route
	looks    looks
	peers    peers
	trouble  trouble
	rest     rest
	apiErr   error
	started  time.Time
	turned   time.Time
	gauged   time.Time
}

func newObserver(o Options, log *slog.Logger) (*observer, error) {
	obs := &observer{
		Options: o, log: log, relays: newRelays(), kubelets: &kubelets{}, requests: make(chan func(time.Time)),
		metrics: metrics.New(o.Version), report: func(events.Notice) {},
		alarms: map[*timeline.Clock]*alarm{}, apiErr: apiserver.ErrConnecting, started: time.Now(),
	}
	obs.timeline = timeline.New(o.Config, obs)
	obs.kubelets.find()
	obs.link = apiserver.NewLink(nodeName(o.Config), func() (apiserver.Identity, error) {
		return identity(o.Config, obs.kubelets.get())
	})
	var err error
	obs.looker, err = newLooker(o.Config, obs.link)
	return obs, err
}

// passive reports whether this is a snapshot, which has no relay to read and nobody to tell.
func (o *observer) passive() bool { return o.FeedDir == "" }

func (o *observer) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var sources sync.WaitGroup
	defer sources.Wait()
	defer cancel()
	sources.Go(func() { o.kubelets.follow(ctx) })
	// A probe may be stuck in the kernel, so nobody waits for the looker.
	go o.looker.run(ctx)
	// The runtime is listed first: the API's news of a pod is misread without knowing what the runtime has of it.
	watchPods := sync.OnceFunc(func() { sources.Go(func() { o.link.Run(ctx, podNews{o}) }) })

	idle := time.NewTimer(relayWait)
	defer idle.Stop()
	if o.passive() {
		idle.Reset(0)
	}
	for known := time.Now(); ; {
		select {
		case <-ctx.Done():
			return nil
		case read := <-o.relays.reads:
			known = read.asked
			o.turn(o.takeIn(read), known)
			idle.Reset(relayWait)
		case <-idle.C:
			// It may be this process that stood still. So silence moves the time on only as fast as the loop turns.
			known = known.Add(pace)
			o.turn(nil, known)
			idle.Reset(pace)
		case result := <-o.looker.results:
			o.looked(result)
			watchPods()
		case request := <-o.requests:
			request(time.Now())
		}
		o.relax(time.Now())
		if o.looks.busy && o.turned.Sub(o.looks.began) > stuckLook && o.turned.Sub(o.started) > stuckLook {
			return errors.New("a probe has not returned")
		}
	}
}

// takeIn deals with the parts of a read that are not calls.
func (o *observer) takeIn(read read) []feed.Change {
	for _, tally := range read.Tallies {
		o.metrics.Tally(tally)
	}
	if read.Missed > 0 {
		o.metrics.Dropped(metrics.DroppedCalls, read.Missed)
		o.timeline.Missed()
		o.looks.soon = true
	}
	o.route.note(read)
	o.kubelets.prefer(o.route.peers())
	return read.Changes
}

// turn brings the timeline up to the present, and acts on it. Steps are judged as of known, the time up to which the
// ends of calls have been heard of, so that an observer which is late blames no call for it.
func (o *observer) turn(changes []feed.Change, known time.Time) {
	news := o.inbox.drain()
	now := time.Now()
	if now.Sub(o.turned) > stuckLook {
		o.started = now // it has just started, or was frozen
	}
	o.followKubelet(now)
	o.followAPI()
	sight := timeline.Sight{Proxied: o.route.proxied(now), API: o.apiErr == nil}
	o.timeline.See(sight)

	// The relay is read a moment after the fact, so its calls are put back in order with the other news.
	for _, change := range changes {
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

	if !o.passive() {
		for clock := range o.timeline.Clocks() {
			o.enforce(clock, known)
			o.alarm(clock, known)
		}
	}
	o.look(now)
	if now.Sub(o.gauged) >= time.Second {
		o.gauged = now
		o.judgeNode(now)
		o.gauge(now)
	}
	if o.turned.IsZero() && o.Ready != nil {
		o.Ready()
	}
	o.turned = now
}

func (o *observer) followAPI() {
	_, err := o.link.Client()
	switch {
	case err == nil && o.apiErr != nil:
		o.log.Info("watching the node's pods", "node", o.link.Node())
	case err != nil && !errors.Is(err, apiserver.ErrConnecting) && (o.apiErr == nil || errors.Is(o.apiErr, apiserver.ErrConnecting)):
		o.log.Warn("no API server for now; events go to this log, and are written when it is there", "error", err)
	}
	o.apiErr = err
}

func (o *observer) writeEvent(ctx context.Context, event *corev1.Event) error {
	client, err := o.link.Client()
	if err != nil {
		return err
	}
	return client.WriteEvent(ctx, event)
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

// inbox holds news for the timeline until the loop's next turn. The API server's own limits on the rate of changes
// bound it, and a loop that does not turn is replaced within seconds.
type inbox struct {
	mu   sync.Mutex
	news []news
}

type news struct {
	at    time.Time
	apply func()
}

func (i *inbox) put(apply func(at time.Time)) {
	i.mu.Lock()
	defer i.mu.Unlock()
	at := time.Now()
	i.news = append(i.news, news{at, func() { apply(at) }})
}

func (i *inbox) drain() []news {
	i.mu.Lock()
	defer i.mu.Unlock()
	all := slices.Clip(i.news)
	i.news = nil
	return all
}

// podNews passes the watch's news to the timeline.
type podNews struct{ o *observer }

func (n podNews) Set(pod *corev1.Pod) {
	n.o.inbox.put(func(at time.Time) { n.o.timeline.SetPod(pod, at) })
}

func (n podNews) Remove(pod *corev1.Pod) {
	n.o.inbox.put(func(at time.Time) { n.o.timeline.RemovePod(pod, at) })
}

func (n podNews) Complete() {
	n.o.inbox.put(func(at time.Time) {
		n.o.timeline.PodsComplete(at)
		n.o.looks.soon = true // for pods that the runtime has and the API has not
	})
}

package observer

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/metrics"
	"github.com/crilens/crilens/internal/output/slowsteps"
	"github.com/crilens/crilens/internal/output/spans"
	"github.com/crilens/crilens/internal/pod/checkpoint"
	"github.com/crilens/crilens/tracing"
)

// Options configure Run.
type Options struct {
	// Config has its RuntimeEndpoint filled in.
	Config *config.Config
	// FeedDir has a socket for each relay, named by its PID. It is empty in observe mode.
	FeedDir string
	// HistoryDir is made with the first record.
	HistoryDir string
	Version    string
	Restarts   uint64
	// Admin is the admin socket. Metrics is nil if there is no metrics port.
	Admin, Metrics net.Listener
	// Installing reports whether a command is changing the kubelet's endpoint. It is needed only with a FeedDir.
	Installing func() bool
	// Ready, if not nil, is called once the relay's calls have been read.
	Ready func()
	Log   io.Writer
}

// flushLimit is how long the last spans may take to leave.
const flushLimit = time.Second

// Run observes the node and reports what it sees, until ctx ends.
func Run(ctx context.Context, o Options) error {
	m := metrics.New(o.Version)
	m.MaxWorkloads = o.Config.MetricsWorkloads
	log, flush := events.NewLog(o.Log, func() { m.Dropped(metrics.DroppedLogLines, 1) })
	defer flush()
	exporter, err := tracing.New(tracing.Options{
		Endpoint: o.Config.Tracing.Endpoint, Protocol: o.Config.Tracing.Protocol, Version: o.Version, Log: log,
		Node:    nodeName(o.Config),
		Dropped: func(n uint64) { m.Dropped(metrics.DroppedSpans, n) },
	})
	if err != nil {
		log.Error("no spans will be exported", "error", err)
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushLimit)
		defer cancel()
		exporter.Close(ctx)
	}()

	obs := newObserver(ctx, o, log, m)
	obs.spans = spans.Spans{Exporter: exporter, Node: obs.link.Node, Inferred: o.FeedDir == ""}
	recorder := events.NewRecorder(events.Options{
		Log: log, Pod: o.Config.Events.Pod, Node: o.Config.Events.Node, PodCondition: o.Config.Events.PodCondition,
		NodeName: obs.link.Node, Write: obs.link.WriteEvent, Dropped: func() { m.Dropped(metrics.DroppedEvents, 1) },
	})
	obs.report = func(n decide.Notification) {
		recorder.Report(n)
		obs.handover.changed = true
	}
	obs.handover.dir, obs.handover.recorder = checkpoint.DirFor(o.Config.AdminSocket), recorder
	predecessors := obs.handover.dir.Others()
	obs.inherit(predecessors)
	defer obs.keepHistory()()
	defer obs.saveAtExit(log)

	var parts sync.WaitGroup
	defer parts.Wait()
	parts.Go(func() { recorder.Run(ctx) })
	parts.Go(func() { obs.handover.adoptEvents(ctx, predecessors) })
	parts.Go(func() { obs.condition.Run(ctx, obs.link) })
	parts.Go(func() { obs.podConditions.Run(ctx, obs.writePodCondition) })
	parts.Go(func() {
		if o.FeedDir != "" {
			obs.relays.Follow(ctx, o.FeedDir, log)
		} else {
			cri.FollowEvents(ctx, o.Config.RuntimeEndpoint, func() { obs.relist(ctx) })
		}
	})
	parts.Go(func() {
		if err := admin.Serve(ctx, o.Admin, obs, m.Handler()); err != nil {
			log.Error("status and explain are not served", "error", err)
		}
	})
	if o.Metrics != nil {
		parts.Go(func() {
			if err := m.Serve(ctx, o.Metrics); err != nil {
				log.Error("the metrics port is not served", "error", err)
			}
		})
	}
	obs.run(ctx)
	return nil
}

// Snapshot observes a node that has no relay. It watches for a few seconds, reporting nothing, and then lets use ask.
func Snapshot(ctx context.Context, cfg *config.Config, use func(admin.Source) error) error {
	if cfg.RuntimeEndpoint == "" {
		detected := *cfg
		var err error
		if detected.RuntimeEndpoint, err = kubelet.DetectRuntime(cfg.Listen); err != nil {
			return err
		}
		cfg = &detected
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	obs := newObserver(ctx, Options{Config: cfg}, slog.New(slog.DiscardHandler), metrics.New(""))
	running.Go(func() { obs.run(ctx) })
	if err := obs.watchAWhile(ctx); err != nil {
		return err
	}
	return use(obs)
}

// watchAWhile waits for the inspections that tell a hang from a moment's work, unless no pod is waiting for anything.
func (o *observer) watchAWhile(ctx context.Context) error {
	const (
		watching = 3500 * time.Millisecond
		atMost   = 8 * time.Second // for an API server that does not answer
	)
	var informed time.Time
	for began := time.Now(); ; {
		_, err := o.link.Client()
		if informed.IsZero() && (!errors.Is(err, kube.ErrConnecting) || time.Since(began) > atMost-watching) {
			informed = time.Now()
		}
		o.refresh(ctx)
		idle := false
		if err := o.do(ctx, func(now time.Time) { idle = o.health.Idle(now) }); err != nil {
			return err
		}
		if !informed.IsZero() && (time.Since(informed) > watching || idle && time.Since(informed) > decide.MinGap) {
			return nil
		}
		try.Pause(ctx, decide.MinGap/2)
	}
}

// client-go logs straight to stderr, which may block. What matters of it comes back as errors.
func init() { klog.SetLogger(logr.Discard()) }

// identity is the node's, from the config where that gives it and from the kubelet otherwise.
func identity(cfg *config.Config, process kubelet.Process) (kube.Identity, error) {
	id := kube.Identity{
		Kubeconfig: cmp.Or(cfg.Kubeconfig, process.Kubeconfig),
		Node:       cmp.Or(cfg.NodeName, strings.ToLower(process.HostnameOverride)),
	}
	switch {
	case id.Kubeconfig != "":
		return id, nil
	case process.PID == 0:
		return id, errors.New("no kubelet is running from which to take a kubeconfig, and none was given with --kubeconfig")
	}
	return id, errors.New("the kubelet has no kubeconfig, and none was given with --kubeconfig")
}

// nodeName is the best guess before any credentials have been read.
func nodeName(cfg *config.Config) string { return cmp.Or(cfg.NodeName, kube.Hostname()) }

// keepHistory sends slow steps to the log and, unless it is switched off, to the history. Call stop after the loop.
func (o *observer) keepHistory() (stop func()) {
	o.slow.Outputs = slowsteps.Outputs{Log: o.log, Header: o.header, Traced: o.spans.Exporter != nil}
	if o.Config.History.MaxSize == 0 {
		return func() {}
	}
	dropped := func() { o.metrics.Dropped(metrics.DroppedHistory, 1) }
	o.history = history.NewWriter(o.HistoryDir, o.Config.History.MaxSize, o.log, dropped)
	starts := history.NewWriter(history.StartsDir(o.HistoryDir), o.Config.History.MaxSize, o.log, dropped)
	o.slow.Record, o.slow.RecordStart = o.history.Add, starts.AddStart
	return func() {
		o.slow.RecordRunning(time.Now())
		var closing sync.WaitGroup
		closing.Go(func() { starts.Close(flushLimit) })
		o.history.Close(flushLimit)
		closing.Wait()
	}
}

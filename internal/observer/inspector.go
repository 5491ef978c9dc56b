package observer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/inspect"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// answerLimit is how long a question waits for a fresh inspection before it is answered from the last one.
const answerLimit = 1400 * time.Millisecond

// inspection is prepared on the loop. Its causes and cost are filled in when it runs, beside the loop.
type inspection struct {
	evidence.Inspection
	clocks    []*timeline.Clock // one for each step, and only for the loop to touch
	questions []chan struct{}

	causes, nodeCauses []diagnose.Cause
	cost               time.Duration
}

// run runs the collectors, which may block, and then the causes.
func (in *inspection) run(ctx context.Context, runner *inspect.Runner) {
	in.cost = runner.Run(ctx, &in.Inspection)
	in.nodeCauses = diagnose.ExplainNode(in.Node)
	for _, seen := range in.Steps {
		in.causes = append(in.causes, diagnose.Explain(seen))
	}
}

// refresh waits, briefly, for an inspection of every step that is going on.
func (o *observer) refresh(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	o.awaitPods(ctx)
	done := make(chan struct{})
	if o.do(ctx, func(time.Time) {
		o.questions = append(o.questions, done)
		o.scheduler.Request(decide.Asked)
	}) == nil {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}

// awaitPods gives a new observer a moment to list the node's pods. Until then, one that only the API server still has
// looks gone.
func (o *observer) awaitPods(ctx context.Context) {
	_ = wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, answerLimit/3, true, func(ctx context.Context) (bool, error) {
		var connecting atomic.Bool
		err := o.do(ctx, func(time.Time) { connecting.Store(errors.Is(o.apiErr, kube.ErrConnecting)) })
		return !connecting.Load(), err
	})
}

// inspect starts an inspection, if it is time for one. The scheduler allows one at a time.
func (o *observer) inspect(ctx context.Context, now time.Time) {
	for c := range o.timeline.Clocks() {
		o.tryStatus(c, now)
	}
	clocks, ok := o.scheduler.Begin(o.timeline, o.findings, o.health.Unhealthy(now), now)
	if !ok {
		return
	}
	kubelet := o.kubelet.Latest()
	in := inspection{clocks: clocks, questions: o.questions}
	in.Node = &evidence.Node{
		APIStale: o.apiErr != nil, Pulls: o.timeline.Pulls(), Runtime: o.health.Runtime, Downloads: o.downloads, Pods: o.nodePods(now),
		Kubelet: evidence.Kubelet{
			PID: kubelet.PID, RootDir: kubelet.RootDir, PullLimit: kubelet.PullLimit, LastRelist: o.health.Route.LastRelist(now),
			Exited: kubelet.Exited, Minor: o.link.KubeletMinor(), ProviderConfig: kubelet.ProviderConfig, ProviderDir: kubelet.ProviderDir,
		},
	}
	for _, c := range clocks {
		subject := o.timeline.Subject(c)
		subject.SkipCostlyCollectors = subject.SkipCostlyCollectors && len(in.questions) == 0
		in.Steps = append(in.Steps, evidence.Snapshot{Subject: subject, Node: in.Node})
		if c.IsWait() && !c.Expected() && !o.findings.Of(c).At.IsZero() && now.Sub(c.Since) > decide.FirstAfter {
			o.link.Verify() // it may be waiting only for news from the API server
		}
	}
	if len(in.questions) > 0 || slices.ContainsFunc(clocks, func(c *timeline.Clock) bool { return c.Step == step.Readiness }) {
		in.Unready = o.timeline.Unready()
	}
	o.questions = nil
	o.sources.Go(func() {
		in.run(ctx, o.runner)
		o.results <- in
	})
}

// tryStatus explains the back-off of a container that keeps exiting by itself, for which its status is enough. One that
// was killed or could not start may have a deeper cause on the node.
func (o *observer) tryStatus(c *timeline.Clock, now time.Time) {
	if !c.IsWait() || c.Last.Granted != evidence.BackOff || len(c.Open) == 0 || c.Pod.API == o.findings.Of(c).Seen.API {
		return
	}
	seen := evidence.Snapshot{Subject: o.timeline.Subject(c), Node: &evidence.Node{Now: now, APIStale: o.apiErr != nil, Runtime: o.health.Runtime}}
	status := evidence.StatusOf(seen.API, c.Container)
	if exit := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); exit == nil || exit.ExitCode >= 128 || exit.Reason == "OOMKilled" {
		return
	}
	if cause := diagnose.Explain(seen); cause.Code == "crash-loop" {
		o.timeline.Observe(c, o.findings.Note(c, seen, cause, now).Activity(), now)
	}
}

// nodePods has each pod with what is known to hold it up, for another pod's wait that leads to it.
func (o *observer) nodePods(now time.Time) map[string]evidence.NodePod {
	pods := map[string]evidence.NodePod{}
	for p := range o.timeline.Pods() {
		if !p.InAPI() {
			continue
		}
		cause := cmp.Or(o.findings.Of(p.Current(now)).Cause, &diagnose.Cause{})
		if cause.Code == "" && !evidence.Ready(p.API) {
			*cause, _ = diagnose.FromStatus(p.API, nil, now)
		}
		if pods[p.Ref.UID] = (evidence.NodePod{API: p.API}); cause.Code != diagnose.Unknown && !cause.Is(diagnose.Benign) {
			pods[p.Ref.UID] = evidence.NodePod{API: p.API, Cause: cause.Summary}
		}
	}
	return pods
}

// inspected takes in a finished inspection.
func (o *observer) inspected(in inspection, at time.Time) {
	began, runtime := o.scheduler.End(in.cost), in.Node.Runtime
	o.downloads, o.latest = in.Node.Downloads, evidence.Node{Sockets: in.Node.Sockets, Limits: in.Node.Limits}
	if runtime.Listed.After(o.health.Runtime.Listed) {
		for _, pod := range o.timeline.SetLists(runtime.Pods, runtime.Listed, at) {
			o.link.Confirm(pod.Namespace, pod.Name, pod.UID)
		}
	}
	for i, c := range in.clocks {
		if c.Running() {
			before := o.findings.Of(c).Cause
			f := o.findings.Note(c, in.Steps[i], in.causes[i], began)
			o.handover.changed = o.handover.changed || before == nil || before.Code != f.Cause.Code || f.Cause.Progress != nil
			if f.Fading() && c.Over(at) {
				o.scheduler.Request(decide.Urgent) // what was reported may no longer be true
			}
			if len(c.Open) > 0 {
				c.Open[0].NotePart(in.causes[i].Part, in.causes[i].Since, began)
			}
			o.timeline.Observe(c, f.Activity(), at)
		}
	}
	o.health.Note(runtime, in.nodeCauses, began)
	for _, question := range in.questions {
		close(question)
	}
}

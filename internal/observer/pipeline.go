package observer

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/metrics"
	"github.com/crilens/crilens/internal/output/slowsteps"
	"github.com/crilens/crilens/internal/output/spans"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// pipeline hands what each stage puts out to the next. It never waits.
type pipeline struct {
	timeline  *timeline.Timeline
	scheduler decide.Scheduler
	findings  *decide.Findings
	alerts    *decide.Alerts
	health    *decide.Health
	slow      *slowsteps.Tracker
	handover  handover
	// downloads passes from each inspection to the next.
	downloads evidence.Downloads
	outputs
}

// outputs are no-ops in a snapshot.
type outputs struct {
	metrics       *metrics.Metrics
	spans         spans.Spans
	report        func(decide.Notification)
	condition     *events.Condition
	podConditions *events.PodConditions
}

func newPipeline(cfg *config.Config, out outputs) *pipeline {
	p := &pipeline{findings: decide.NewFindings(), handover: handover{inherited: map[step.ID]savedStep{}}, outputs: out}
	p.timeline, p.alerts = timeline.New(cfg, p), decide.NewAlerts(p.findings)
	p.health, p.slow = decide.NewHealth(p.timeline, p.findings), slowsteps.New(p.timeline, p.findings)
	return p
}

// act cuts and reports what is due for each step.
func (p *pipeline) act(cut func(call step.CallKey, message string), now time.Time) {
	if p.handover.missed {
		p.handover.missed = false
		p.timeline.Missed()
	}
	if len(p.handover.inherited) > 0 {
		for _, c := range slices.Collect(p.timeline.Clocks()) {
			p.resume(c, now)
		}
	}
	for c := range p.timeline.Clocks() {
		// Until the runtime has answered, a pod's labels may be unknown, and with them the override that spares it.
		if !p.health.Runtime.Listed.IsZero() {
			for _, due := range p.alerts.DueCuts(c, now) {
				if due.ReportOnly {
					p.reportCut(decide.DeadlineWouldApply, due.Call, p.findings.Of(c).OfAttempt(due.Call), due.Message, now)
				} else {
					cut(due.Call.Key, due.Message) // reported only if the cut is what ends the call
				}
			}
		}
		p.reportStep(c, p.alerts.Due(c, now), now)
		if !p.alerts.Said(c).Warned.IsZero() {
			p.slow.Running(c, now)
		}
	}
	for _, n := range p.alerts.Progress(p.timeline, now) {
		p.report(n)
	}
	p.slow.Advance(now)
}

func (p *pipeline) reportStep(c *timeline.Clock, due []decide.Notification, now time.Time) {
	for _, n := range due {
		if n.First {
			p.metrics.OverBudget(c.Step, n.Cause)
		}
		if n.Reason.OverBudget() && n.Count == 1 {
			p.spans.OverBudget(c, p.findings.Of(c), now)
		}
		p.report(n)
	}
}

func (p *pipeline) reportCut(reason decide.Reason, s *timeline.Step, cause *diagnose.Cause, message string, now time.Time) {
	p.metrics.Cut(s.Name, reason == decide.DeadlineWouldApply)
	p.slow.Cut(s, reason == decide.DeadlineWouldApply, cause, message, now)
	p.report(p.alerts.Cut(reason, s, cause, message))
}

// checkNode reports on the node as a whole.
func (p *pipeline) checkNode(o Options, now time.Time) {
	due, verdict := p.health.Check(now)
	for _, n := range due {
		p.report(n)
	}
	if !o.Config.Events.NodeCondition {
		p.condition.Set(decide.Verdict{Absent: true})
	} else if verdict != nil {
		p.condition.Set(*verdict)
	}
	p.markStuckPods(o.Config.Events.PodCondition, now)
	stuck := map[metrics.Stuck]int{}
	for _, c := range p.health.Stuck(now) {
		stuck[metrics.Stuck{Step: c.Step, Cause: p.findings.Of(c).Reported().Code}]++
	}
	p.metrics.Set(metrics.Gauges{
		InFlight: metrics.InFlight(p.timeline.Calls()), Stuck: stuck, Stall: cmp.Or(verdict, &decide.Verdict{}).Cause,
		KubeletConnected: p.health.Route.Proxied(now), Observing: p.health.Route.Direct, ObserverRestarts: o.Restarts,
	})
}

// StepEnded implements timeline.Listener.
func (p *pipeline) StepEnded(s *timeline.Step) {
	cause := p.findings.StepEnded(s)
	if s.Replayed || s.Name.Is(step.Endless) {
		return
	}
	p.scheduler.StepEnded(s)
	if s.Outcome == step.Cut {
		p.reportCut(decide.DeadlineEnforced, s, cause, s.Error, s.End)
	}
	if s.Call != nil && codes.Code(s.Call.End.Code) == codes.Unavailable && p.health.Runtime.Down == "" {
		p.scheduler.Request(decide.Urgent)
	}
	if trace := p.spans.Step(s, cause); !s.Lost {
		p.metrics.Step(s.Name, s.Outcome, s.End.Sub(s.Start), trace)
	}
}

// PhaseEnded implements timeline.Listener.
func (p *pipeline) PhaseEnded(phase *timeline.Phase) {
	if s := phase.Scheduling(); s != nil {
		if p.StepEnded(s); p.slow.Scheduled(s) {
			p.metrics.OverBudget(s.Name, "unscheduled")
		}
	}
	p.spans.Phase(phase)
}

// PodStarted implements timeline.Listener.
func (p *pipeline) PodStarted(pod *timeline.Pod, at time.Time) {
	p.metrics.Start(p.slow.Started(pod, at).Workload, at.Sub(pod.Phases[0].Began()))
}

// ClockStopped implements timeline.Listener.
func (p *pipeline) ClockStopped(c *timeline.Clock, at time.Time) {
	if !c.Last.Replayed || at.IsZero() {
		p.resume(c, at) // it may have ended while no observer ran
	}
	if saved, inspected := p.saved(c); inspected {
		if p.handover.changed = true; at.IsZero() {
			p.handover.inherited[c.ID] = saved // for the clock under which the step goes on
		}
	}
	warned := !p.alerts.Said(c).Warned.IsZero()
	due := p.alerts.ClockStopped(c, at)
	// It may have passed its budget and ended between two turns of the loop.
	if p.reportStep(c, due, at); warned || len(due) > 0 {
		p.slow.Stopped(c, at)
	}
	p.findings.ClockStopped(c)
}

// PodForgotten implements timeline.Listener.
func (p *pipeline) PodForgotten(pod *timeline.Pod) {
	p.findings.PodForgotten(pod)
	p.alerts.PodForgotten(pod)
}

// PodDropped implements timeline.Listener.
func (p *pipeline) PodDropped() { p.metrics.Dropped(metrics.DroppedPods, 1) }

package timeline

import (
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// Subject describes the step to the collectors and the causes.
func (t *Timeline) Subject(c *Clock) evidence.Subject {
	p, s := c.Pod, c.Last
	subject := evidence.Subject{
		Pod: p.Ref, API: p.API, Deleting: p.deleting(), Stages: p.stages(), Stopped: p.Stopped, PullStall: p.Policy().PullStall,
		Step: c.Step, Hidden: t.hidden, Since: c.Since, StartUnknown: c.StartUnknown, Granted: s.Granted,
		Container: c.Container, ContainerID: s.ContainerID, SandboxID: s.SandboxID, Image: s.Image,
		Failure: c.failure(), SkipCostlyCollectors: c.Expected(),
		Repeats: c.repeats, Vanished: slices.Clone(p.vanished),
	}
	if calls := c.InFlight(); len(calls) > 0 {
		subject.Call = calls[0].Start
	}
	if c.IsWait() {
		if subject.NoCRICallSince = c.Noticed; p.last != nil {
			subject.NoCRICallSince = p.last.End
		}
	}
	if s.Call != nil && s.Call.Target != nil {
		subject.Executable = s.Call.Target.Executable
	}
	if c.Failed != nil {
		subject.LastError, subject.ErrorClass = c.Failed.Error, c.Failed.ErrorClass()
	} else if c.IsWait() && !p.sandbox.ready {
		subject.LastError = p.sandbox.failure
	}
	if c.Abandoned != nil {
		subject.Abandoned = c.Abandoned.End
	}
	return subject
}

// failure finds what a step that is between attempts, or a wait, follows on.
func (c *Clock) failure() evidence.Failure {
	s := c.Failed
	if c.IsWait() {
		switch own, last := c.Pod.containers[c.Container], c.Pod.last; {
		case last != nil && willRetry(last):
			s = last
		case own == nil || own.runs():
		case own.failedCall != nil:
			s = own.failedCall
		case !own.failedHook.IsZero():
			return evidence.Failure{Step: step.PostStartHook, Outcome: step.Error, At: own.failedHook}
		}
	}
	if s == nil {
		return evidence.Failure{}
	}
	text := s.Error
	if all := s.Clock.pullErrors; len(all) > 1 && s.Outcome == step.Error {
		text = "[" + strings.Join(all, ", ") + "]" // as the kubelet reports them
	}
	return evidence.Failure{Step: s.Name, Image: s.Image, Outcome: s.Outcome, Error: text, ExitCode: s.Call.End.ExitCode, At: s.End, Took: s.End.Sub(s.Start)}
}

package timeline

import (
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/traceid"
)

const (
	maxPhases = 4
	// A phase keeps its first keptSteps steps and the latest up to maxSteps, however long it retries.
	maxSteps  = 128
	keptSteps = 32
	// Of quick attempts that fail alike, it keeps the first keptRepeats and the latest.
	keptRepeats = 3
)

// Step is one call, or one wait between calls.
type Step struct {
	Pod *Pod
	// Phase is the one that it is shown in; nil for a poll or a probe, and for a pod of which no phase is known.
	Phase *Phase
	Name  step.Name

	Container, ContainerID, SandboxID, Image string
	// Granted is the time that it may take by design.
	Granted time.Duration

	Start, End time.Time
	// StartUnknown is set when its start was not witnessed.
	StartUnknown bool
	Outcome      step.Outcome
	Error        string

	// Call is nil for a wait.
	Call *step.Call
	Key  step.CallKey
	// Unsure is set for a hook that may be of the other kind.
	Unsure bool
	// Replayed is set when an earlier observer has reported its end, and Lost when that end was not witnessed.
	Replayed, Lost bool

	// Clock times it together with its other attempts; nil for an event stream, and for a gap that may be no step.
	Clock *Clock
	basis wait // what a wait was opened for; evidence may have renamed it since

	parts       []Part
	callsHidden bool
}

// Noteworthy is false for a poll or a probe, until it has taken a second more than it was granted.
func (s *Step) Noteworthy(now time.Time) bool {
	return s.Name.Is(step.Lifecycle) || now.Sub(s.Start) >= s.Granted+time.Second
}

// PhaseKind says what a phase is for. It names the root span.
type PhaseKind string

// The kinds of phase.
const (
	Start       PhaseKind = "PodStart"
	Restart     PhaseKind = "PodRestart"
	Termination PhaseKind = "PodTermination"
	// Debug is the start of an ephemeral container, beside a pod that runs.
	Debug PhaseKind = "PodDebug"
)

// Phase is a pod's start, one of its restarts, or its termination. Each is a trace.
type Phase struct {
	Pod   *Pod
	Kind  PhaseKind
	Trace traceid.Trace

	Start, End   time.Time
	StartUnknown bool
	// Interrupted is set for a start or restart that a deletion overtook.
	Interrupted bool
	Steps       []*Step

	// A phase is reported when it has first ended, and only if it has steps that no earlier observer reported.
	hasNewSteps, ended bool
}

func (ph *Phase) add(s *Step) {
	if len(ph.Steps) >= maxSteps {
		ph.Steps = slices.Delete(ph.Steps, keptSteps, keptSteps+1)
	}
	s.Phase, ph.Steps = ph, append(ph.Steps, s)
}

// fold lets one wait stand for a quick attempt and the waits on either side, so that a retry loop takes no more room
// as it goes on.
func (ph *Phase) fold(s *Step) {
	i := slices.Index(ph.Steps, s)
	if i < 1 || i+1 == len(ph.Steps) || s.End.Sub(s.Start) > time.Second {
		return
	}
	if before, after := ph.Steps[i-1], ph.Steps[i+1]; before.Call == nil && after.Call == nil && before.Name == after.Name && !after.End.IsZero() {
		before.End = after.End
		ph.Steps = slices.Delete(ph.Steps, i, i+2)
	}
}

func (ph *Phase) remove(s *Step) {
	ph.Steps = slices.DeleteFunc(ph.Steps, func(other *Step) bool { return other == s })
}

// enterPhase makes the phase with that trace the pod's open one.
func (t *Timeline) enterPhase(p *Pod, kind PhaseKind, trace traceid.Trace, at time.Time) {
	if p.phase != nil && p.phase.Trace == trace {
		return
	}
	if p.phase != nil && !p.awaitsReadiness() {
		p.phase.Interrupted = kind == Termination && p.phase.Kind != Termination && p.phase.Kind != Debug && (p.deleting() || len(p.calls) > 0)
	}
	t.leavePhase(p, at)
	phase := &Phase{Pod: p, Kind: kind, Trace: trace, Start: at}
	if i := slices.IndexFunc(p.Phases, func(ph *Phase) bool { return ph.Trace == trace }); i >= 0 {
		phase = p.Phases[i]
		phase.End, p.Phases = time.Time{}, slices.Delete(p.Phases, i, i+1)
	} else if len(p.Phases) >= maxPhases {
		p.Phases = slices.Delete(p.Phases, 0, 1)
	}
	p.phase, p.Phases = phase, append(p.Phases, phase)
}

// leavePhase ends the pod's wait and its open phase.
func (t *Timeline) leavePhase(p *Pod, at time.Time) {
	if w := p.wait; w != nil && w.basis.unknown {
		at = w.Start // nothing says that the pod was still waiting for anything
	}
	t.endWait(p, at)
	phase := p.phase
	if phase == nil {
		return
	}
	p.phase, phase.End = nil, at
	if phase.hasNewSteps && !phase.ended {
		t.listener.PhaseEnded(phase)
	}
	phase.ended = true
}

// terminate opens the pod's termination. A pod that was stopped when it finished gets another when it is deleted.
func (t *Timeline) terminate(p *Pod, at time.Time) {
	if p.phase != nil && p.phase.Kind == Termination {
		return
	}
	trace := traceid.Termination(p.Ref.UID)
	if n := len(p.Phases); n > 0 && p.deleting() {
		if last := p.Phases[n-1]; last.Kind == Termination && (last.Trace != trace || last.End.Before(p.Deleted)) {
			trace = traceid.Removal(p.Ref.UID)
		}
	}
	t.enterPhase(p, Termination, trace, at)
}

// latest is the open phase, or else the last one; nil if there has been none.
func (p *Pod) latest() *Phase {
	if len(p.Phases) == 0 {
		return nil
	}
	return p.Phases[len(p.Phases)-1]
}

// Trace is that of the pod's latest phase, or else of its start.
func (p *Pod) Trace() traceid.Trace {
	if phase := p.latest(); phase != nil {
		return phase.Trace
	}
	return traceid.Start(p.Ref.UID)
}

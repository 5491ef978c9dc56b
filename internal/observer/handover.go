package observer

import (
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/slowsteps"
	"github.com/crilens/crilens/internal/pod/checkpoint"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

const (
	// A predecessor has written its last checkpoint by predecessorGone after this observer's start, or has been killed.
	predecessorGone = 5 * time.Second
	// A checkpoint follows a change within a second, or later by perStep for each step in it. With no change, one is
	// written every keepFresh while it holds anything.
	perStep, keepFresh = 10 * time.Millisecond, timeline.InheritFor / 4
)

// stateVersion changes when a field of savedState changes its meaning.
const stateVersion = 1

// savedState is one observer's knowledge at one moment.
type savedState struct {
	Version int
	At      time.Time
	// Relay is the PID of the relay that was serving.
	Relay     int
	Timeline  timeline.Saved
	Steps     []savedStep
	Events    []events.Delivery
	Downloads evidence.Downloads
	Slow      []slowsteps.Saved
}

// savedStep is what was found and said of one step.
type savedStep struct {
	ID        step.ID
	Cause     *diagnose.Cause
	Inspected time.Time
	Said      decide.Said
}

// handover is the state of the checkpoints, as the loop sees it.
type handover struct {
	dir checkpoint.Dir
	// recorder is nil in a snapshot, which neither inherits nor saves.
	recorder *events.Recorder
	writing  try.One[error]
	// changed is set when there is news for the next checkpoint. The last was written at saved, with that many steps.
	changed bool
	saved   time.Time
	steps   int

	// inherited has the saved steps until their clocks turn up.
	inherited map[step.ID]savedStep
	// missed is set if calls may have gone unseen since the inherited checkpoint.
	missed bool
}

// readStates returns the states in those of the files that can be read, oldest first.
func readStates(files []string) (states []savedState) {
	for _, file := range files {
		var s savedState
		if data, err := os.ReadFile(file); err == nil && json.Unmarshal(data, &s) == nil && s.Version == stateVersion {
			states = append(states, s)
		}
	}
	slices.SortFunc(states, func(a, b savedState) int { return a.At.Compare(b.At) })
	return states
}

// inherit takes over from the latest checkpoint, if that is recent.
func (p *pipeline) inherit(files []string) {
	states := readStates(files)
	if len(states) == 0 || time.Since(states[len(states)-1].At) > timeline.InheritFor {
		return
	}
	s, h := states[len(states)-1], &p.handover
	h.missed = s.Relay != p.health.Route.Serving
	p.downloads = s.Downloads
	p.timeline.Inherit(s.Timeline, s.At)
	p.slow.Inherit(s.Slow)
	for _, saved := range s.Steps {
		h.inherited[saved.ID] = saved
	}
}

// resume gives a clock what the predecessor found and said of its step.
func (p *pipeline) resume(c *timeline.Clock, now time.Time) {
	h := &p.handover
	saved, ok := h.inherited[c.ID]
	if !ok {
		return
	}
	delete(h.inherited, c.ID)
	p.alerts.Inherit(c, saved.Said)
	if saved.Cause != nil {
		seen := evidence.Snapshot{Subject: p.timeline.Subject(c), Node: &evidence.Node{}}
		if f := p.findings.Note(c, seen, *saved.Cause, saved.Inspected); c.Running() {
			p.timeline.Observe(c, f.Activity(), now)
		}
	}
}

// adoptEvents takes over the events that the predecessors could not write, once they have stopped trying.
func (h *handover) adoptEvents(ctx context.Context, files []string) {
	if !try.Sleep(ctx, predecessorGone) {
		return // the files are left for the next observer
	}
	for _, s := range slices.Backward(readStates(files)) {
		h.recorder.Adopt(s.Events)
	}
	for _, file := range files {
		_ = os.Remove(file) // one that stays is too old for the next observer
	}
}

// saveIfDue writes a checkpoint in the background.
func (p *pipeline) saveIfDue(log *slog.Logger, now time.Time) {
	h := &p.handover
	maps.DeleteFunc(h.inherited, func(_ step.ID, s savedStep) bool { return now.Sub(s.Inspected) > timeline.InheritFor })
	since := now.Sub(h.saved)
	if h.recorder == nil || h.writing.Outstanding() || since < time.Duration(h.steps)*perStep || !h.changed && (h.steps == 0 || since < keepFresh) {
		return
	}
	before, _ := h.writing.Latest()
	state := p.state(now)
	h.changed, h.saved, h.steps = false, now, max(len(state.Steps), len(state.Slow))+len(state.Events)
	h.writing.Start(nil, func() error {
		err := h.dir.Write(state)
		if err != nil && before == nil {
			log.Warn("no checkpoint can be written, so a reload would forget ages and queued events", "error", err)
		}
		return err
	})
}

// saveAtExit writes the last checkpoint, after the loop and the recorder have stopped.
func (p *pipeline) saveAtExit(log *slog.Logger) {
	ctx, cancel := context.WithTimeout(context.Background(), flushLimit)
	defer cancel()
	if state := p.state(time.Now()); !p.handover.writing.Wait(ctx) || p.handover.dir.Write(state) != nil {
		if len(state.Events) > 0 {
			log.Warn("queued events are lost, as no checkpoint can be written", "events", len(state.Events))
		}
	}
}

// state includes what was inherited and has not turned up yet, as reloads may follow each other quickly.
func (p *pipeline) state(now time.Time) savedState {
	s := savedState{
		Version: stateVersion, At: now, Relay: p.health.Route.Serving, Timeline: p.timeline.Save(), Events: p.handover.recorder.Queued(),
		Downloads: p.downloads, Slow: p.slow.Save(), Steps: slices.Collect(maps.Values(p.handover.inherited)),
	}
	for c := range p.timeline.Clocks() {
		if saved, inspected := p.saved(c); inspected {
			s.Steps = append(s.Steps, saved)
		}
	}
	return s
}

func (p *pipeline) saved(c *timeline.Clock) (s savedStep, inspected bool) {
	f := p.findings.Of(c)
	return savedStep{ID: c.ID, Cause: f.Cause, Inspected: f.At, Said: p.alerts.Said(c)}, !f.At.IsZero()
}

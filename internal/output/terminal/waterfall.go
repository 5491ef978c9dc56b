package terminal

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

// A long waterfall keeps its first rows and its last: how the pod began, and where it is now.
const (
	firstRows = 8
	lastRows  = 16
)

// minKubeletWait hides the kubelet's short pause between any two calls. A row for each would double the waterfall.
const minKubeletWait = 100 * time.Millisecond

// waterfall draws a bar per step on one axis of time. A step that still runs ends in an arrow.
func (p *page) waterfall(pod view.Pod, whole bool) {
	steps := pod.Timeline
	if len(steps) == 0 {
		return
	}
	axis := newAxis(steps)
	steps = withParts(steps)
	if !whole {
		steps = slices.DeleteFunc(slices.Clone(steps), func(s view.Step) bool {
			return s.Step == step.KubeletWait && s.Outcome != "" && seconds(s.Seconds) < minKubeletWait
		})
	}
	labels, times := 0, 0
	for _, s := range steps {
		labels = max(labels, columns(stepLabel(s, pod)))
		times = max(times, stepTime(s).columns())
	}
	labels = min(labels, p.width*2/5)
	cells := max(p.width-labels-times-4, 2)

	hidden := len(steps) - firstRows - lastRows
	shownError := ""
	for i, s := range steps {
		if !whole && hidden > 1 && i >= firstRows && i < firstRows+hidden {
			if i == firstRows {
				p.wrap(nil, 0, styled(dim, "… "+count(hidden, "step")+" more; --verbose shows them"))
			}
			continue
		}
		label := abridge(stepLabel(s, pod), labels)
		offset, drawn := axis.bar(s, cells)
		p.lines = append(p.lines, append(line{
			styled(plain, label), gap(labels - columns(label) + 2 + offset),
			styled(barStyle(s, pod.OverBudget), drawn), gap(cells - offset - columns(drawn) + 2),
		}, stepTime(s)...).clip(p.width))
		// A retry loop would otherwise repeat one long text for each attempt.
		if s.Error != "" && s.Error != shownError {
			p.wrap(line{gap(2)}, 2, styled(dim, s.Error))
			shownError = s.Error
		}
	}
}

// withParts gives each part of a step a row below it.
func withParts(steps []view.Step) (rows []view.Step) {
	for _, s := range steps {
		rows = append(rows, s)
		for _, part := range s.Parts {
			rows = append(rows, view.Step{Step: step.Name("└ " + part.Name), Start: part.Start, Seconds: part.Seconds, Outcome: step.OK})
		}
	}
	return rows
}

func stepLabel(s view.Step, pod view.Pod) string {
	name := string(s.Step)
	if s.Unaccounted {
		name = "(unaccounted)"
	}
	if s.Step == pod.Step && s.Outcome == "" {
		name = cmp.Or(waiting(pod), name)
	}
	return styled(plain, strings.TrimSpace(name+" "+shortID(s.Container))).text
}

func stepTime(s view.Step) line {
	text := line{styled(plain, lasting(seconds(s.Seconds), s.StartUnknown))}
	if s.Outcome != "" && s.Outcome != step.OK {
		text = append(text, styled(red, " "+string(s.Outcome)))
	}
	return text
}

func barStyle(s view.Step, overBudget bool) style {
	switch {
	case s.Outcome == step.OK:
		return green
	case s.Outcome == "" && !overBudget:
		return yellow
	}
	return red
}

// An axis is the time from the start of the first step to the end of the last.
type axis struct {
	start   time.Time
	seconds float64
}

func newAxis(steps []view.Step) axis {
	first := slices.MinFunc(steps, func(a, b view.Step) int { return a.Start.Compare(b.Start) })
	a := axis{start: first.Start, seconds: time.Microsecond.Seconds()}
	for _, s := range steps {
		a.seconds = max(a.seconds, s.Start.Sub(a.start).Seconds()+max(s.Seconds, 0))
	}
	return a
}

// bar returns a step's bar and the cell in which it begins. A step too short for a cell is a sliver.
func (a axis) bar(s view.Step, cells int) (offset int, drawn string) {
	cell := func(seconds float64) int { return int(math.Round(seconds / a.seconds * float64(cells))) }
	from := s.Start.Sub(a.start).Seconds()
	offset = min(cell(from), cells-1)
	length := min(cell(from+max(s.Seconds, 0)), cells) - offset
	switch {
	case s.Outcome == "":
		return offset, strings.Repeat("█", max(length-1, 0)) + "▶"
	case length < 1 || cell(s.Seconds) < 1:
		return offset, "▏"
	}
	return offset, strings.Repeat("█", length)
}

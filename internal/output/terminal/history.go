package terminal

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

// History writes a row for each slow step, and then the time lost to each cause. Times are in the zone of h.Time.
func (s Screen) History(h view.History) error {
	p := s.page()
	node := cmp.Or(h.Node, "this node")
	if len(h.Steps) == 0 {
		p.wrap(nil, 2, styled(bold, node+": no step is recorded to have passed its budget"))
		p.cuts(h)
		p.notes(h.Notes)
		return s.write(p)
	}
	p.wrap(nil, 2, styled(bold, node+": "+count(len(h.Steps), "slow step")))

	p.stepTable(h.Steps, h.Time)
	for _, s := range slices.Backward(h.Steps) {
		if s.Ref.UID != "" {
			command := map[bool]string{true: "crilens explain " + s.Ref.String(), false: "kubectl crilens explain -n " + s.Ref.Namespace + " " + s.Ref.Name}
			p.section()
			p.add(styled(dim, "For the timeline and evidence: "), styled(plain, command[s.Node == ""]))
			break
		}
	}
	p.cuts(h)
	p.notes(h.Notes)

	rows := []line{heading("CAUSE", "TIME LOST", "STEPS", "PODS")}
	for _, t := range h.Totals {
		rows = append(rows, line{
			styled(yellow, string(t.Code)), styled(plain, lasting(seconds(t.Seconds), false)),
			styled(plain, strconv.Itoa(t.Steps)), styled(plain, strconv.Itoa(t.Pods)),
		})
	}
	p.section()
	p.lines = append(p.lines, align(rows, 0)...)
	return s.write(p)
}

func (p *page) stepTable(steps []view.SlowStep, now time.Time) {
	rows := []line{heading("BEGAN ("+now.Format("MST")+")", "NODE", "POD", "STEP", "TOOK", "CAUSE", "ENDED")}
	for _, slow := range steps {
		pod := "(node)"
		if slow.Ref.UID != "" {
			pod = slow.Ref.String()
		}
		rows = append(rows, line{
			styled(plain, slow.Since.In(now.Location()).Format(time.DateTime)), styled(plain, slow.Node), styled(plain, pod),
			styled(plain, slowStepLabel(slow)), styled(plain, took(slow)), styled(yellow, string(slow.Cause.Code)), ending(slow),
		})
	}
	p.section()
	p.lines = append(p.lines, align(rows, 0)...)
}

func (p *page) cuts(h view.History) {
	if len(h.Cuts) > 0 {
		p.section()
		p.add(styled(bold, count(len(h.Cuts), "call")+" passed a limit"))
		p.stepTable(h.Cuts, h.Time)
	}
}

func slowStepLabel(s view.SlowStep) string {
	if s.Cause.WaitsFor != "" {
		return "waiting for " + s.Cause.WaitsFor
	}
	return strings.TrimSpace(string(s.Step) + " " + shortID(s.Container))
}

func took(s view.SlowStep) string {
	return lasting(seconds(s.Seconds), s.StartUnknown || s.Outcome == "" && !s.Ongoing && s.Cut == "")
}

// ending says how a step ended. A wait has no outcome of its own when the pod's deletion ends it.
func ending(s view.SlowStep) run {
	switch {
	case s.Cut == "reported":
		return styled(yellow, "would be cut")
	case s.Ongoing:
		return styled(alert, "not yet")
	case s.Outcome == "":
		return styled(yellow, "not seen")
	case s.Deleted && s.Step.Is(step.Wait):
		return styled(red, "pod deleted")
	case s.Deleted:
		return styled(red, string(s.Outcome)+", pod deleted")
	case s.Outcome == step.OK:
		return styled(green, string(s.Outcome))
	}
	return styled(red, string(s.Outcome))
}

// slowSteps adds a line for each of the latest steps of a pod that passed their budgets, or with all for every one.
func (p *page) slowSteps(e view.Explanation, all bool) {
	const shown = 5
	label, steps := "Was slow", e.History
	if hidden := len(steps) - shown; hidden > 1 && !all {
		p.field(label, styled(dim, "… "+count(hidden, "step")+" more; --verbose shows them"))
		label, steps = "", steps[hidden:]
	}
	for _, s := range steps {
		p.wrap(line{styled(dim, label), gap(labelWidth - len(label))}, labelWidth+2,
			styled(plain, s.Since.In(e.Time.Location()).Format(time.DateTime+" MST")+": "+slowStepLabel(s)+" took "+took(s)),
			styled(plain, "(budget "+lasting(seconds(s.BudgetSeconds), false)+"),"), styled(yellow, string(s.Cause.Code)+";"),
			styled(plain, "ended:"), ending(s))
		if label = ""; e.Cause == nil || e.Cause.Summary != s.Cause.Summary {
			p.wrap(line{gap(labelWidth), styled(dim, "  └ ")}, labelWidth+4, styled(plain, s.Cause.Summary))
		}
	}
}

package terminal

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

// maxNodeFacts keeps the pods on the first screen; explain has the rest.
const maxNodeFacts = 3

// Status writes the node problems, and then a row per pod.
func (s Screen) Status(st view.Status) error {
	p := s.page()
	p.status(st, 0)
	return s.write(p)
}

// status shortens the names of pods to fit the table in fit columns, unless fit is zero.
func (p *page) status(st view.Status, fit int) {
	p.wrap(nil, 2, styled(bold, summary(st)))
	for _, c := range st.NodeCauses {
		p.section()
		p.cause("Node", c.Cause, alert)
		p.field("Affects", styled(plain, affected(c, st.Time)))
		p.grounds(c.Cause, maxNodeFacts)
		p.advice(c.Cause)
	}
	if len(st.Pods) > 0 {
		p.section()
		p.table(st, fit)
	}
	if i := slices.IndexFunc(st.Pods, func(pod view.Pod) bool { return pod.Cause != nil || pod.OverBudget }); i >= 0 {
		p.section()
		p.add(styled(dim, "For evidence and advice: "), styled(plain, "crilens explain "+st.Pods[i].Ref.String()))
	}
	p.notes(st.Notes)
}

// summary is such as "node-1: 2 pods stuck, 1 under way".
func summary(st view.Status) string {
	var stuck, failing, moving, settled int
	for _, pod := range st.Pods {
		switch {
		case pod.OverBudget:
			stuck++
		case pod.Cause != nil && (pod.Step == "" || pod.Cause.Failing):
			failing++
		case pod.Step != "" || pod.State != evidence.PodRunning && pod.State != evidence.PodGone:
			moving++
		default:
			settled++
		}
	}
	nothing := "no pod is stuck, starting or stopping"
	if len(st.NodeCauses) > 0 {
		nothing = "the node is in trouble"
	}
	text := cmp.Or(st.Node, "this node")
	if st.Source == view.Snapshot {
		text += " (snapshot)"
	}
	return text + ": " + cmp.Or(tally(stuck, failing, moving, settled), nothing)
}

// tally is such as "2 pods stuck, 1 under way", or empty if there is no pod.
func tally(stuck, failing, moving, settled int) string {
	var parts []string
	kinds := []string{"stuck", "in trouble", "under way", "settled"}
	for i, n := range []int{stuck, failing, moving, settled} {
		switch {
		case n > 0 && parts == nil:
			parts = append(parts, count(n, "pod")+" "+kinds[i])
		case n > 0:
			parts = append(parts, strconv.Itoa(n)+" "+kinds[i])
		}
	}
	return strings.Join(parts, ", ")
}

// affected is such as "3 pods in RunPodSandbox, for 41s".
func affected(c view.NodeCause, now time.Time) string {
	text := "the whole node"
	if len(c.Pods) > 0 {
		text = count(len(c.Pods), "pod")
		if c.Step != "" {
			text += " in " + string(c.Step)
		}
	}
	if !c.Since.IsZero() {
		text += ", for " + lasting(now.Sub(c.Since), false)
	}
	return text
}

func podRow(pod view.Pod, now time.Time, barCells int) line {
	lasted := styled(plain, age(pod, now))
	if b := budget(pod); b != "" && lasted.text != "" {
		lasted.text += "/" + b
	}
	if pod.OverBudget {
		lasted.style = alert
	}
	var progress, cause run
	if n, ok := percent(pod.Progress); ok {
		progress = styled(plain, fmt.Sprintf("%s %d%%", bar(n, barCells), n))
	} else if pod.Progress != nil && pod.Progress.Done > 0 {
		progress = styled(plain, amount(pod.Progress.Done, pod.Progress.Unit))
	}
	if pod.Cause != nil {
		cause = styled(urgency(pod), string(pod.Cause.Code))
	}
	where := styled(plain, cmp.Or(waiting(pod), string(pod.Step)))
	return line{styled(plain, pod.Ref.String()), styled(plain, state(pod)), where, lasted, progress, cause}
}

func (p *page) table(st view.Status, fit int) {
	rows := func(barCells int) []line {
		all := []line{heading("POD", "STATE", "STEP", "AGE/BUDGET", "PROGRESS", "CAUSE")}
		for _, pod := range st.Pods {
			all = append(all, podRow(pod, st.Time, barCells))
		}
		return all
	}
	lines := align(rows(10), 0)
	if lines[0].columns()-columnGap > cmp.Or(fit, p.width) {
		lines = align(rows(4), fit) // with its percentage, this bar is about as wide as the heading
	}
	p.add(lines[0]...)
	for i, pod := range st.Pods {
		p.add(lines[i+1]...)
		if text := detail(pod); text != "" && !shownAbove(pod, st.NodeCauses) {
			p.wrap(line{styled(dim, "  └ ")}, 4, styled(plain, text))
		}
	}
}

// shownAbove reports whether the pod's cause is printed above the table, so that 110 rows do not each repeat it.
func shownAbove(pod view.Pod, causes []view.NodeCause) bool {
	return pod.Cause != nil && slices.ContainsFunc(causes, func(c view.NodeCause) bool {
		return c.Code == pod.Cause.Code && slices.Contains(c.Pods, pod.Ref)
	})
}

// detail is the sentence that goes with a pod's row.
func detail(pod view.Pod) string {
	switch {
	case pod.Cause != nil:
		return pod.Cause.Summary
	case pod.Doing == "" && pod.Progress != nil:
		return progressText(pod.Progress)
	}
	return pod.Doing
}

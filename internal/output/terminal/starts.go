package terminal

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

const (
	// stepMarks has a letter for each of view.StartSteps, so that a bar can be read without colour.
	stepMarks = "SVNQPCXIHRK?"
	// maxGroups bounds the table; the JSON has them all.
	maxGroups, shareCells = 30, 20
)

var markStyles = []style{"35", "34", "36", yellow, yellow, green, green, "34", "35", "36", dim, dim}

// Starts writes a row for each group, with a bar that shows the steps' shares of its mean start.
func (s Screen) Starts(a view.Starts) error {
	p, total := s.page(), 0
	for _, g := range a.Groups {
		total += g.Count
	}
	p.wrap(nil, 2, styled(bold, fmt.Sprintf("%s: %s since %s", cmp.Or(a.Node, "all nodes"), count(total, "start"), a.Since.In(a.Time.Location()).Format(time.DateTime+" MST"))))
	shown, used := a.Groups[:min(len(a.Groups), maxGroups)], map[int]bool{}
	rows := []line{heading(strings.ToUpper(a.By), "COUNT", "MEDIAN", "P95")}
	for _, g := range shown {
		// A namespace that all have would only take the room of their names.
		if namespace, rest, _ := strings.Cut(g.Name, "/"); a.By == "workload" &&
			!slices.ContainsFunc(shown, func(other view.StartGroup) bool { return !strings.HasPrefix(other.Name, namespace+"/") }) {
			g.Name = rest
		}
		rows = append(rows, line{styled(plain, g.Name), styled(plain, strconv.Itoa(g.Count)), styled(plain, tenths(g.MedianSeconds)), styled(plain, tenths(g.P95Seconds))})
	}
	p.section()
	for i, row := range align(rows, p.width-shareCells-columnGap) {
		if i > 0 {
			p.add(append(row, shares(shown[i-1].StartTimes, used)...)...)
			p.change(shown[i-1], a)
		} else if len(shown) > 0 {
			p.add(append(row, styled(dim, "STEPS"))...)
		}
	}
	if more := len(a.Groups) - len(shown); more > 0 {
		p.add(styled(dim, fmt.Sprintf("… and %d more; -o json has them all", more)))
	}
	var legend []run
	for i, name := range view.StartSteps {
		if used[i] {
			legend = append(legend, styled(markStyles[i], stepMarks[i:i+1]+"="+string(name)))
		}
	}
	if p.section(); legend != nil {
		p.wrap(nil, 0, legend...)
	}
	p.notes(a.Notes)
	return s.write(p)
}

func tenths(s float64) string {
	if s < 60 {
		return fmt.Sprintf("%.1fs", s)
	}
	return safetext.Duration(seconds(s))
}

// shares draws the bar, and notes in used which steps it shows.
func shares(t view.StartTimes, used map[int]bool) (drawn line) {
	sum := 0.0
	for i, name := range view.StartSteps {
		sum += t.Steps[name]
		if cells := int(math.Round(shareCells*sum/max(t.MeanSeconds, 0.001))) - drawn.columns(); cells > 0 {
			drawn, used[i] = append(drawn, run{strings.Repeat(stepMarks[i:i+1], cells), markStyles[i]}), true
		}
	}
	return drawn
}

// change says how a group differs from the earlier period, if one was asked about.
func (p *page) change(g view.StartGroup, a view.Starts) {
	text := styled(dim, "no start in the earlier period")
	switch {
	case a.CompareSeconds == 0:
		return
	case g.Change != nil:
		how := map[bool]string{true: "more", false: "less"}[g.Change.Seconds > 0]
		text = styled(yellow, fmt.Sprintf("the median was %s; %s takes %s %s%s",
			tenths(g.Before.MedianSeconds), g.Change.Step, tenths(math.Abs(g.Change.Seconds)), how, onNodes(g.Change.Nodes)))
	case g.Before != nil:
		text = styled(dim, "the median was "+tenths(g.Before.MedianSeconds)+"; no step has changed much")
	}
	p.wrap(line{styled(dim, "  └ ")}, 4, text)
}

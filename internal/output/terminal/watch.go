package terminal

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// A Watch shows one status after another: in place on a terminal, and as a line per change in a pipe.
type Watch struct {
	screen Screen
	source string

	// On a terminal: the height of the frame that is showing, and the size that it was drawn for.
	drawn, columns, rows int
	// In a pipe: the latest notification for each subject. It is nil before the first status.
	printed map[string]notification
}

// A notification is the line that a watch in a pipe prints for a pod, a cause or a note.
type notification struct {
	// version changes when a new line is due; text also changes with the clock.
	version, text string
	// resolved is printed when the subject leaves the status, if it is not empty.
	resolved string
}

// Watch returns a Watch that has shown nothing yet. source names what gives the statuses.
func (s Screen) Watch(source string) *Watch { return &Watch{screen: s, source: source} }

// Show shows the next status.
func (w *Watch) Show(st view.Status) error {
	if w.screen.Size == nil {
		return w.printChanges(summary(st), "", st)
	}
	columns, _ := w.screen.Size()
	p := w.frame()
	p.status(st, columns)
	return w.redraw(p)
}

// Fail shows that there is no status for now. In a pipe, earlier lines remain valid.
func (w *Watch) Fail(now time.Time, err error) error {
	text := err.Error() + "; trying again"
	if w.screen.Size != nil {
		p := w.frame()
		p.wrap(nil, 2, styled(alert, text))
		return w.redraw(p)
	}
	if _, known := w.printed["failure"]; known {
		return nil
	}
	if w.printed == nil {
		w.printed = map[string]notification{}
	}
	w.printed["failure"] = notification{resolved: w.source + " answers again"}
	return w.printLines(now, []string{text})
}

func (w *Watch) frame() *page { return &page{width: w.screen.page().width, redrawn: true} }

func (w *Watch) redraw(p *page) error {
	columns, rows := w.screen.Size()
	var b strings.Builder
	switch {
	case w.drawn > 0 && (columns != w.columns || rows != w.rows):
		// The terminal has wrapped the old frame anew, so where it began is no longer known.
		b.WriteString("\x1b[H\x1b[2J")
	case w.drawn > 0:
		fmt.Fprintf(&b, "\r\x1b[%dA", w.drawn)
	}
	// A frame that scrolls cannot be drawn over. The last row is the cursor's.
	lines := p.lines
	if room := max(rows-1, 1); len(lines) > room {
		more := styled(dim, "… "+count(len(lines)-room+1, "line")+" more; in a pipe all are shown")
		lines = append(lines[:room-1], line{more})
	}
	for _, l := range lines {
		b.WriteString("\x1b[2K" + w.screen.render(l.clip(columns)) + "\n")
	}
	b.WriteString("\x1b[J")
	w.drawn, w.columns, w.rows = len(lines), columns, rows
	_, err := io.WriteString(w.screen.Out, b.String())
	return err
}

// printChanges prints the headline at first, and whenever its version changes.
func (w *Watch) printChanges(headline, version string, st view.Status) error {
	var lines []string
	now := map[string]notification{}
	report := func(subject string, n notification) {
		if before, known := w.printed[subject]; !known || before.version != n.version {
			lines = append(lines, n.text)
		}
		now[subject] = n
	}
	for _, note := range st.Notes {
		report("note "+note, notification{text: "note: " + note})
	}
	seen := map[string]int{}
	for _, c := range st.NodeCauses {
		// Two culprits can give the same code in the same step.
		subject := fmt.Sprint("node ", c.Code, " ", c.Step)
		seen[subject]++
		report(fmt.Sprint(subject, " ", seen[subject]), notification{
			text:     fmt.Sprintf("node: %s: %s (%s)", c.Code, c.Summary, affected(c, st.Time)),
			resolved: fmt.Sprintf("node: %s is over", c.Code),
		})
	}
	for _, pod := range st.Pods {
		report("pod "+pod.Ref.String()+" "+pod.Ref.UID, podNotification(pod, st.Time))
	}
	for _, subject := range slices.Sorted(maps.Keys(w.printed)) {
		if _, still := now[subject]; !still && w.printed[subject].resolved != "" {
			lines = append(lines, w.printed[subject].resolved)
		}
	}
	if _, begun := w.printed["headline"]; !begun {
		lines, w.printed = slices.Insert(lines, 0, headline), map[string]notification{"headline": {version: version}}
	}
	report("headline", notification{version: version, text: headline})
	w.printed = now
	return w.printLines(st.Time, lines)
}

func podNotification(pod view.Pod, now time.Time) notification {
	var parts []string
	for _, r := range headline(pod, now) {
		parts = append(parts, words(r.text)...)
	}
	text := strings.Join(parts, " ")
	done, known := percent(pod.Progress)
	if known {
		text += fmt.Sprintf(", %d%%", done)
	}
	if pod.OverBudget {
		text += ", over budget"
	}
	var code string
	if pod.Cause != nil {
		code = string(pod.Cause.Code)
	}
	for _, part := range []string{code, detail(pod)} {
		if part != "" {
			text += ": " + part
		}
	}
	return notification{
		version:  fmt.Sprintln(state(pod), pod.Step, pod.Container, pod.Attempts, pod.OverBudget, code, known, done/10, pod.Doing != ""),
		text:     text,
		resolved: pod.Ref.String() + " waits no longer",
	}
}

func (w *Watch) printLines(now time.Time, lines []string) error {
	var b strings.Builder
	for _, text := range lines {
		b.WriteString(now.Local().Format(time.TimeOnly) + " " + safetext.Line(text, maxText) + "\n")
	}
	_, err := io.WriteString(w.screen.Out, b.String())
	return err
}

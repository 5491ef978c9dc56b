package terminal

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// lasting says how long something took, or has taken so far.
func lasting(d time.Duration, atLeast bool) string {
	text := safetext.Duration(max(d, 0))
	if d > 0 && d < time.Millisecond {
		text = "<1ms"
	}
	if atLeast {
		return "at least " + text
	}
	return text
}

// age is how long the pod has been in its step, or "" if that is not known.
func age(pod view.Pod, now time.Time) string {
	if pod.Step == "" && waiting(pod) == "" || pod.Since.IsZero() {
		return ""
	}
	return lasting(now.Sub(pod.Since), pod.StartUnknown)
}

func budget(pod view.Pod) string {
	if pod.BudgetSeconds <= 0 {
		return ""
	}
	return safetext.Duration(seconds(pod.BudgetSeconds))
}

func state(pod view.Pod) string {
	if pod.Finished && pod.Cause != nil {
		return "failed"
	} else if pod.Finished {
		return "finished"
	}
	return string(pod.State)
}

// waiting is such as "waiting for a finalizer". It is "" where the name of the pod's step says enough.
func waiting(pod view.Pod) string {
	if pod.Cause == nil || pod.Cause.WaitsFor == "" {
		return ""
	}
	return "waiting for " + pod.Cause.WaitsFor
}

// urgency colours what is said about the pod's step.
func urgency(pod view.Pod) style {
	if pod.OverBudget {
		return alert
	}
	return yellow
}

func count(n int, noun string) string { return english.Plural(n, noun, "") }

// percent is the share that is done, rounded down so that 100 means done; ok is false if the total is not known.
func percent(p *view.Progress) (n int, ok bool) {
	if p == nil || p.Total <= 0 {
		return 0, false
	}
	return int(min(max(100*float64(p.Done)/float64(p.Total), 0), 100)), true
}

func bar(percent, cells int) string {
	full := percent * cells / 100
	return strings.Repeat("█", full) + strings.Repeat("░", cells-full)
}

// progressText is such as "downloading, 12.0 MiB of 25.0 MiB, about 13s left".
func progressText(p *view.Progress) string {
	var parts []string
	if p.Phase != "" {
		parts = append(parts, p.Phase)
	}
	switch {
	case p.Unit == "percent":
	case p.Total > 0 && p.Unit == "bytes":
		parts = append(parts, amount(p.Done, p.Unit)+" of "+amount(p.Total, p.Unit))
	case p.Total > 0:
		parts = append(parts, fmt.Sprintf("%d of %s", p.Done, amount(p.Total, p.Unit)))
	case p.Done > 0:
		parts = append(parts, amount(p.Done, p.Unit)+" so far")
	}
	if p.ETASeconds > 0 {
		parts = append(parts, "about "+safetext.Duration(max(seconds(p.ETASeconds).Round(time.Second), time.Second))+" left")
	}
	return strings.Join(parts, ", ")
}

func amount(n int64, unit string) string {
	if unit == "bytes" {
		return safetext.Bytes(n)
	}
	return strings.TrimSpace(fmt.Sprintf("%d %s", n, unit))
}

// evidence adds one fact to a line. A fact's further lines are indented, so that it is plain where the next begins.
func (p *page) evidence(label string, facts []view.Fact) {
	for _, fact := range facts {
		// Leading spaces draw a tree of processes.
		indent := labelWidth + min(len(fact.Text)-len(strings.TrimLeft(fact.Text, " ")), p.width/4)
		text, path := styled(plain, fact.Text), styled(plain, fact.Path).text
		text.text = strings.ReplaceAll(text.text, path, glued(path))
		p.wrap(line{styled(dim, label), gap(indent - len(label))}, indent+2, text)
		label = ""
	}
}

// grounds adds a cause's chain, its quotes, and some of the facts that the chain does not repeat.
func (p *page) grounds(c view.Cause, facts int) {
	for i, hop := range c.Chain {
		if i == 0 {
			p.field("Chain", styled(plain, hop.Text))
		} else {
			p.wrap(line{gap(labelWidth), styled(dim, "└ ")}, labelWidth+2, styled(plain, hop.Text))
		}
	}
	for i, q := range slices.DeleteFunc(slices.Clone(c.Quotes), func(q view.Quote) bool { return q.Count < 2 && strings.Contains(c.Summary, q.Text) }) {
		who := string(q.Source)
		if q.Count > 1 {
			who += ", " + count(q.Count, "time")
		}
		p.evidence([]string{"Said", ""}[min(i, 1)], []view.Fact{{Text: who + ": " + q.Text}})
	}
	rest := slices.DeleteFunc(slices.Clone(c.Evidence), func(f view.Fact) bool {
		return slices.ContainsFunc(c.Chain, func(hop view.Hop) bool { return hop.Verb != "" && strings.HasSuffix(f.Text, " "+hop.Text) })
	})
	p.evidence("Evidence", rest[:min(len(rest), facts)])
}

func (p *page) cause(label string, c view.Cause, s style) {
	p.field(label, styled(s, string(c.Code)+":"), styled(bold, c.Summary))
}

func (p *page) advice(c view.Cause) {
	if c.Advice != "" {
		p.field("Try", styled(green, strings.TrimSuffix(c.Advice, c.Command)))
	}
	switch {
	case c.Command == "":
	case p.redrawn:
		p.field("", styled(green, c.Command))
	default:
		p.add(gap(labelWidth), styled(green, c.Command))
	}
}

func (p *page) notes(notes []string) {
	for i, note := range notes {
		if i == 0 {
			p.section()
		}
		p.field("Note", styled(plain, note))
	}
}

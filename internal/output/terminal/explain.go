package terminal

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// Explain writes what holds a pod up, and its waterfall. Unless verbose, it shortens a long waterfall.
func (s Screen) Explain(e view.Explanation, verbose bool) error {
	p := s.page()
	p.wrap(nil, 2, headline(e.Pod, e.Time)...)
	p.section()
	if e.Cause != nil {
		p.cause("Cause", *e.Cause, urgency(e.Pod))
	}
	if e.Doing != "" {
		p.field("Doing", styled(plain, e.Doing))
	}
	if e.Progress != nil {
		var text []run
		if n, ok := percent(e.Progress); ok {
			text = append(text, styled(plain, fmt.Sprintf("%s %d%%", bar(n, 16), n)))
		}
		p.field("Progress", append(text, styled(plain, progressText(e.Progress)))...)
	}
	if e.Cause != nil {
		p.grounds(*e.Cause, len(e.Cause.Evidence))
		p.advice(*e.Cause)
	}
	p.slowSteps(e, verbose)
	p.section()
	p.waterfall(e.Pod, verbose)
	p.section()
	p.evidence("Seen", e.Seen)
	if verbose && e.Ref.UID != "" {
		p.field("UID", styled(plain, e.Ref.UID))
	}
	if e.TraceID != "" {
		p.field("Trace", styled(plain, e.TraceID))
	}
	p.notes(e.Notes)
	if last := len(p.lines) - 1; len(p.lines[last]) == 0 {
		p.lines = p.lines[:last]
	}
	return s.write(p)
}

// headline is such as "shop/web-0 is starting: 41s in RunPodSandbox (budget 30s)".
func headline(pod view.Pod, now time.Time) []run {
	name, is := styled(bold, pod.Ref.String()), "is "+string(pod.State)
	switch {
	case pod.Finished && pod.Cause != nil:
		is = "has failed"
	case pod.Finished:
		is = "has finished"
	case pod.State == evidence.PodOrphaned:
		is = "was force-deleted but is still on the node"
	}
	switch {
	case pod.Step == "" && pod.Doing != "" && pod.State == evidence.PodRunning:
		return []run{name, styled(plain, is+", and is not Ready yet")}
	case pod.Step == "" && pod.Cause == nil && pod.State == evidence.PodRunning:
		return []run{name, styled(plain, is+", and nothing holds it up")}
	case pod.Step == "" && (waiting(pod) == "" || pod.Since.IsZero()):
		return []run{name, styled(plain, is)}
	}
	where := cmp.Or(waiting(pod), "in "+string(pod.Step))
	if pod.Container != "" {
		where += " of " + pod.Container
	}
	var details []string
	if b := budget(pod); b != "" {
		details = append(details, "budget "+b)
	}
	if pod.Attempts > 1 {
		details = append(details, fmt.Sprintf("attempt %d", pod.Attempts))
	}
	if pod.RanSeconds > 0 {
		details = append(details, safetext.Duration(seconds(pod.RanSeconds))+" spent in attempts")
	}
	if details != nil {
		where += " (" + strings.Join(details, ", ") + ")"
	}
	return []run{name, styled(plain, is+":"), styled(urgency(pod), age(pod, now)), styled(plain, where)}
}

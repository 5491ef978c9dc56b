package decide

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/text/safetext"
)

// several is how many pods one cause must hold up to be a problem of the node.
const several = 3

// A Stall is one cause, and the pods that it keeps over their budgets, oldest first.
type Stall struct {
	Cause  diagnose.Cause
	Since  time.Time
	Clocks []*timeline.Clock
	// WholeNode is set if the cause is proven without any pod being stuck.
	WholeNode bool

	hold hold
}

type stallKey struct {
	code    diagnose.Code
	culprit string
}

func (s Stall) key() stallKey {
	switch {
	case s.WholeNode:
		return stallKey{code: s.Cause.Code}
	case len(s.Cause.Chain) > 0: // waits that end in one party are one fault, wherever they begin
		return stallKey{culprit: s.Cause.Culprit}
	}
	return stallKey{s.Cause.Code, s.Cause.Culprit}
}

// Stuck returns, for each pod that is over a budget, the step that holds it up, oldest first.
func (h *Health) Stuck(now time.Time) []*timeline.Clock {
	var clocks []*timeline.Clock
	for p := range h.timeline.Pods() {
		if c := p.Current(now); c != nil && c.Over(now) && (!c.IsWait() || h.findings.Of(c).Cause != nil) {
			clocks = append(clocks, c)
		}
	}
	slices.SortFunc(clocks, func(a, b *timeline.Clock) int { return a.Since.Compare(b.Since) })
	return clocks
}

// Stalls returns the node's problems, the widest first.
func (h *Health) Stalls(now time.Time) []Stall {
	all := map[stallKey]*Stall{}
	for _, s := range h.proven {
		all[s.key()] = &s
	}
	for _, c := range h.Stuck(now) {
		cause := h.findings.Of(c).Reported()
		s := cmp.Or(all[stallKey{code: cause.Code}], all[Stall{Cause: cause}.key()])
		if s == nil && cause.Culprit == "" {
			continue
		} else if s == nil {
			s = &Stall{Cause: cause, Since: c.Since}
			all[s.key()] = s
		}
		s.Clocks = append(s.Clocks, c)
		s.Cause.Traits |= cause.Traits
	}
	var stalls []Stall
	for _, s := range all {
		if s.WholeNode || s.Cause.Is(diagnose.StallsNode) || len(s.Clocks) >= several {
			stalls = append(stalls, *s)
		}
	}
	slices.SortFunc(stalls, func(a, b Stall) int {
		return cmp.Or(cmp.Compare(len(b.Clocks), len(a.Clocks)), a.Since.Compare(b.Since), cmp.Compare(a.Cause.Code, b.Cause.Code))
	})
	return stalls
}

// Step is the one that all the pods are in; empty if they are in several.
func (s Stall) Step() step.Name {
	if len(s.Clocks) == 0 || slices.ContainsFunc(s.Clocks, func(c *timeline.Clock) bool { return c.Step != s.Clocks[0].Step }) {
		return ""
	}
	return s.Clocks[0].Step
}

func (s Stall) describe() string {
	text := fmt.Sprintf("%s (%s)", s.Cause.Summary, s.Cause.Code)
	if len(s.Clocks) == 0 {
		return text
	}
	var names []string
	for _, c := range s.Clocks {
		names = append(names, c.Pod.Ref.String())
	}
	subject := fmt.Sprintf("%d pods are", len(s.Clocks))
	if len(s.Clocks) == 1 {
		subject = "1 pod is"
	}
	return fmt.Sprintf("%s held up in %s (%s): %s", subject, cmp.Or(s.Step(), "several steps"), safetext.Some(names, several), text)
}

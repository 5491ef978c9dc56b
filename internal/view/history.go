package view

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
)

// History is the answer of history. Its header has no source, as each step has its own.
type History struct {
	Header
	// Steps are in the order in which they began.
	Steps []SlowStep `json:"steps"`
	// Totals has the cause that cost the most time first.
	Totals []Total `json:"totals"`
	// Cuts has the calls that were cut, or would have been. Error is what the kubelet was told, or would have been.
	Cuts []SlowStep `json:"cuts,omitempty"`
}

// SlowStep is a step that passed its budget. The fields that Pod has too mean the same.
type SlowStep struct {
	// ID is absent from a record that an earlier release wrote.
	ID step.ID `json:"stepID,omitempty"`
	// Ref is zero for a call about the whole node.
	Ref          PodRef    `json:"pod,omitzero"`
	Source       Source    `json:"source"`
	Step         step.Name `json:"step"`
	Container    string    `json:"container,omitempty"`
	Since        time.Time `json:"since"`
	StartUnknown bool      `json:"atLeast,omitempty"`
	// Seconds runs to the end of the last attempt or, for a step without an outcome, to when it was last seen.
	Seconds       float64 `json:"seconds"`
	Attempts      int     `json:"attempts,omitempty"`
	BudgetSeconds float64 `json:"budgetSeconds"`
	// Cause has no advice: that names processes and pods which may be others by now.
	Cause Cause `json:"cause"`

	// Outcome is that of the last attempt. It is absent if the step is Ongoing, or its end was not seen.
	Outcome step.Outcome `json:"outcome,omitempty"`
	Error   string       `json:"error,omitempty"`
	// Ongoing is set when the running crilens says that the pod is still in the step.
	Ongoing bool `json:"ongoing,omitempty"`
	// Deleted is set when the pod was deleted before it had started.
	Deleted bool `json:"deleted,omitempty"`
	// Cut is set only for one of a history's Cuts: "made", or under reportOnly "reported".
	Cut string `json:"cut,omitempty"`
	// Node is set in the history of a cluster.
	Node string `json:"node,omitempty"`
}

// End is when the step ended, or was last seen.
func (s SlowStep) End() time.Time {
	return s.Since.Add(time.Duration(s.Seconds * float64(time.Second)))
}

// Total is the time that pods spent in slow steps with one cause. Steps of one pod that ran side by side count once.
type Total struct {
	Code    Code    `json:"code"`
	Seconds float64 `json:"seconds"`
	Steps   int     `json:"steps"`
	Pods    int     `json:"pods"`
}

// Totals adds up steps that are in the order in which they began.
func Totals(list []SlowStep) []Total {
	type podAndCause struct {
		uid  string
		code Code
	}
	counted := map[podAndCause]time.Time{} // until when
	sums := []Total{}
	for _, s := range list {
		i := slices.IndexFunc(sums, func(t Total) bool { return t.Code == s.Cause.Code })
		if i < 0 {
			i, sums = len(sums), append(sums, Total{Code: s.Cause.Code})
		}
		key := podAndCause{s.Ref.UID, s.Cause.Code}
		until, seen := counted[key]
		if sums[i].Steps++; !seen && s.Ref.UID != "" {
			sums[i].Pods++
		}
		if s.End().After(until) {
			sums[i].Seconds += min(s.Seconds, s.End().Sub(until).Seconds())
			counted[key] = s.End()
		}
	}
	slices.SortStableFunc(sums, func(a, b Total) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return sums
}

package slowsteps

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
	"github.com/crilens/crilens/internal/view"
)

// Started records where the time of a start went, and returns that. Each moment counts for one step.
func (t *Tracker) Started(p *timeline.Pod, ready time.Time) view.Start {
	owner := cmp.Or(view.OwnerOf(p.API).Family(), view.Owner{Kind: "Pod", Name: p.Ref.Name})
	start := view.Start{
		UID: p.Ref.UID, Ready: ready.Unix(), Workload: p.Ref.Namespace + "/" + owner.Kind + "/" + owner.Name, Image: p.API.Spec.Containers[0].Image,
	}
	counted := p.Phases[0].Began()
	count := func(name step.Name, until time.Time) {
		if !slices.Contains(view.StartSteps[:], name) {
			name = step.KubeletWait // a stop or a removal, between two attempts
		}
		millis := max(until.Sub(counted).Milliseconds(), 0)
		start.Millis[slices.Index(view.StartSteps[:], name)] += millis
		counted = counted.Add(time.Duration(millis) * time.Millisecond)
	}
	for _, s := range timeline.StepsOf(p.Phases...) {
		if count(view.Unaccounted, s.Start); !s.Unaccounted() {
			count(s.Name, cmp.Or(s.End, ready))
		}
	}
	if count(view.Unaccounted, ready); t.RecordStart != nil {
		start.Node = t.Header(ready).Node
		t.RecordStart(start)
	}
	return start
}

// Scheduled records a wait for a node that took longer than its budget, and reports whether it did. The node learns of
// that wait only once it is over.
func (t *Tracker) Scheduled(s *timeline.Step) (slow bool) {
	budget, ok := s.Pod.Policy().Budget(string(s.Name))
	if slow = ok && s.End.Sub(s.Start) >= budget; slow {
		t.recordOnce(s, s.End, view.SlowStep{BudgetSeconds: budget.Seconds(), Cause: view.Cause{Code: "unscheduled", Summary: "the pod had no node"}})
	}
	return slow
}

// Cut records a call that was cut, or under reportOnly would have been. cause may be nil.
func (t *Tracker) Cut(s *timeline.Step, reportOnly bool, cause *diagnose.Cause, message string, now time.Time) {
	cut := view.SlowStep{Cut: "made", Error: message, Cause: answers.PastCause(*cmp.Or(cause, &diagnose.Cause{Code: diagnose.Unknown}))}
	if reportOnly {
		cut.Cut = "reported"
	}
	t.recordOnce(s, now, cut)
}

// recordOnce fills in a record from a step that no later record will tell of.
func (t *Tracker) recordOnce(s *timeline.Step, end time.Time, r view.SlowStep) {
	if t.Record == nil {
		return
	}
	header := t.Header(end)
	r.ID, r.Ref, r.Source, r.Step, r.Container = step.ID(fmt.Sprint(s.Start.UnixMilli())), s.Pod.Ref, header.Source, s.Name, s.Container
	r.Since, r.Seconds, r.Outcome = s.Start, end.Sub(s.Start).Round(time.Millisecond).Seconds(), s.Outcome
	t.Record(history.Record{SlowStep: r, Node: header.Node})
}

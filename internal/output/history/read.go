package history

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

// Query selects steps. The zero value selects all.
type Query struct {
	// Since leaves out the steps that had ended by then.
	Since     time.Time
	Namespace string
	// Status, if not nil, asks the running crilens. It is called if a step has no outcome, to see whether it goes on.
	Status func() (view.Status, error)
}

// Read lists the slow steps in dir. A directory that does not exist is an empty history. It gives up when ctx ends, or
// the disk hangs.
func Read(ctx context.Context, dir string, q Query) (view.History, error) {
	steps, cuts, node := steps{}, []view.SlowStep(nil), ""
	notes, err := scan(ctx, dir, func(line []byte) bool {
		var r Record
		if json.Unmarshal(cutTimeline(line), &r) != nil {
			return false
		}
		switch node = r.Node; {
		case q.Namespace != "" && r.Ref.Namespace != q.Namespace:
		case r.Cut == "":
			steps.add(r.SlowStep)
		case !r.End().Before(q.Since):
			cuts = append(cuts, r.SlowStep)
		}
		return true
	})
	if err != nil {
		return view.History{}, err
	}
	h := view.History{Header: view.Header{SchemaVersion: view.SchemaVersion, Node: node, Notes: notes}, Steps: steps.sorted(), Cuts: cuts}
	if q.Status != nil && slices.ContainsFunc(h.Steps, func(s view.SlowStep) bool { return s.Outcome == "" }) {
		if status, err := q.Status(); err == nil {
			markOngoing(h.Steps, status)
		}
	}
	h.Time = time.Now()
	h.Steps = slices.DeleteFunc(h.Steps, func(s view.SlowStep) bool { return s.End().Before(q.Since) })
	h.Totals = view.Totals(h.Steps)
	return h, nil
}

// Past is what the history has of one pod.
type Past struct {
	// Last is the pod's latest record.
	Last Record
	// Longest is the longest of its steps, with the fullest timeline that was recorded around it. A step that has no
	// timeline, such as a probe, is taken only if none has one.
	Longest Record
	// Steps are in the order in which they began. There is at least one.
	Steps []view.SlowStep
}

// Find returns the pods that match name, the latest last, and notes on what could not be read. The name is
// NAMESPACE/POD, POD or a UID. It gives up when ctx ends, or the disk hangs.
func Find(ctx context.Context, dir, name string) (pods []Past, notes []string, err error) {
	// Most lines are told apart without decoding them. The search is faster without the opening quote, which is everywhere.
	quoted, _ := json.Marshal(name[strings.LastIndex(name, "/")+1:]) // a string always encodes
	steps, records := steps{}, map[string][]Record{}
	notes, err = scan(ctx, dir, func(line []byte) bool {
		var r Record
		if !bytes.Contains(line, quoted[1:]) {
			return true
		} else if json.Unmarshal(line, &r) != nil {
			return false
		}
		if r.Cut == "" && (name == r.Ref.UID || name == r.Ref.Name || name == r.Ref.String()) {
			steps.add(r.SlowStep)
			records[r.Ref.UID] = append(records[r.Ref.UID], r)
		}
		return true
	})
	if err != nil {
		return nil, nil, err
	}
	for uid, steps := range steps {
		slices.SortStableFunc(steps, bySince)
		pods = append(pods, Past{records[uid][len(records[uid])-1], longest(steps, records[uid]), steps})
	}
	slices.SortFunc(pods, func(a, b Past) int { return bySince(a.Steps[0], b.Steps[0]) })
	return pods, notes, nil
}

// longest returns the longest step with the latest timeline that covers it. It sorts by the timelines' ends, not by the
// order of records, as an observer that is being replaced may write after its successor.
func longest(steps []view.SlowStep, records []Record) Record {
	steps = slices.Clone(steps)
	slices.SortStableFunc(steps, func(a, b view.SlowStep) int { return cmp.Compare(b.Seconds, a.Seconds) })
	records = slices.DeleteFunc(slices.Clone(records), func(r Record) bool { return len(r.Timeline) == 0 })
	slices.SortStableFunc(records, func(a, b Record) int { return a.timelineEnd().Compare(b.timelineEnd()) })
	for _, s := range steps {
		for _, r := range slices.Backward(records) {
			if !r.timelineEnd().After(s.Since) {
				break
			} else if r.Timeline[0].Start.Before(s.End()) {
				r.SlowStep = s
				return r
			}
		}
	}
	return Record{SlowStep: steps[0]}
}

func (r Record) timelineEnd() (end time.Time) {
	for _, s := range r.Timeline {
		if at := s.Start.Add(time.Duration(s.Seconds * float64(time.Second))); at.After(end) {
			end = at
		}
	}
	return end
}

// steps joins the records of each step, by pod UID.
type steps map[string][]view.SlowStep

// lookBack is how many of a pod's latest steps are searched for the one that a record belongs to. It keeps a query
// linear.
const lookBack = 64

func (all steps) add(s view.SlowStep) {
	pod := all[s.Ref.UID]
	for i := len(pod) - 1; i >= max(len(pod)-lookBack, 0); i-- {
		if same(pod[i], s) {
			pod[i] = join(pod[i], s)
			return
		}
	}
	all[s.Ref.UID] = append(pod, s)
}

func (all steps) sorted() []view.SlowStep {
	list := []view.SlowStep{}
	for _, pod := range all {
		list = append(list, pod...)
	}
	slices.SortFunc(list, bySince)
	return list
}

func bySince(a, b view.SlowStep) int {
	return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Ref.UID, b.Ref.UID), cmp.Compare(a.Step, b.Step), cmp.Compare(a.Container, b.Container))
}

// same reports whether a later record of a pod is of the same step as an earlier one.
func same(earlier, later view.SlowStep) bool {
	if earlier.ID == "" || later.ID == "" {
		return sameWithoutID(earlier, later)
	}
	// An observer that took over nothing, as after a switch of mode, gives a step a new ID. But only polls and probes
	// can run twice at once.
	takenOver := earlier.Outcome == "" && earlier.Step == later.Step && earlier.Container == later.Container && earlier.Step.Is(step.Lifecycle)
	return earlier.ID == later.ID || takenOver && sameWithoutID(earlier, later)
}

// sameWithoutID is for a record from before steps had IDs, which only its times tie to the others of its step. Two
// observers' estimates of the start may differ, and evidence may have renamed a wait.
func sameWithoutID(earlier, later view.SlowStep) bool {
	if (earlier.Step != later.Step || earlier.Container != later.Container) && (!earlier.Step.Is(step.Wait) || !later.Step.Is(step.Wait)) {
		return false
	}
	overlap := later.Since.Before(earlier.End()) && !later.End().Before(earlier.Since)
	return overlap && (earlier.Outcome == "" || later.Since.Sub(earlier.Since).Abs() < time.Second)
}

// join merges two records of a step. The later wins, unless its observer had not yet seen the step end. It keeps the
// earliest start, which an observer that has just started may not know.
func join(earlier, later view.SlowStep) view.SlowStep {
	if later.Outcome == "" && earlier.Outcome != "" {
		return earlier
	}
	if later.ID == "" && later.Cause.Code == diagnose.Unknown && earlier.Cause.Code != later.Cause.Code {
		later.Cause = earlier.Cause // such records never took a cause back
	}
	later.ID = cmp.Or(later.ID, earlier.ID)
	later.Deleted = later.Deleted || earlier.Deleted // an inferred step may go on into the termination
	if lost := later.Since.Sub(earlier.Since); lost > 0 {
		later.Since, later.StartUnknown, later.Seconds = earlier.Since, earlier.StartUnknown, later.Seconds+lost.Seconds()
	}
	return later
}

// markOngoing brings the steps that the node's status still shows up to its time.
func markOngoing(list []view.SlowStep, status view.Status) {
	going := map[step.ID]bool{}
	for _, p := range status.Pods {
		going[p.StepID] = true
	}
	for _, c := range status.NodeCauses {
		going[c.StepID] = true
	}
	for i, s := range list {
		if s.Outcome == "" && s.ID != "" && going[s.ID] {
			list[i].Ongoing, list[i].Seconds = true, status.Time.Sub(s.Since).Round(time.Millisecond).Seconds()
		}
	}
}

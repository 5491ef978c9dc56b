package answers

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

// PastCause is a cause as the history keeps it: without advice, which could by then hit another process or pod.
func PastCause(cause diagnose.Cause) view.Cause {
	return view.Cause{Code: cause.Code, Summary: cause.Summary, Evidence: cause.Evidence, Quotes: cause.View(false).Quotes, WaitsFor: cause.WaitsFor}
}

// WithPast adds to the node's explanation of a pod what the history has of the pods with its name.
func WithPast(e view.Explanation, asked string, pods []history.Past) view.Explanation {
	if i := slices.IndexFunc(pods, func(p history.Past) bool { return p.Last.Ref.UID == e.Ref.UID }); i >= 0 {
		// The step that the pod is in now has the headline.
		e.History = slices.DeleteFunc(slices.Clone(pods[i].Steps), func(s view.SlowStep) bool { return s.ID != "" && s.ID == e.StepID })
		if e.State == evidence.PodGone && !e.Finished && e.Step == "" && e.Cause == nil {
			e = recalled(e, pods[i].Longest)
		}
		pods = slices.Delete(slices.Clone(pods), i, i+1)
	}
	if len(pods) > 0 {
		e.Notes = append(slices.Clone(e.Notes), namesakes(pods, asked != e.Ref.UID, e.Time.Location()))
	}
	return e
}

// FromPast explains the latest of the pods in the history that match a name, of which the node could not tell for the
// reason nodeErr.
func FromPast(asked string, pods []history.Past, nodeErr error, now time.Time) (view.Explanation, error) {
	missing, absent := errors.AsType[*view.NoSuchPod](nodeErr)
	if len(pods) == 0 || absent && missing.Ambiguous {
		return view.Explanation{}, nodeErr
	}
	if err := checkUnambiguous(asked, pods, func(p history.Past) string { return p.Last.Ref.String() }); err != nil {
		return view.Explanation{}, err
	}
	latest := pods[len(pods)-1]
	e := view.Explanation{
		Header: view.Header{SchemaVersion: view.SchemaVersion, Node: latest.Last.Node, Source: latest.Last.Source, Time: now},
		Pod:    view.Pod{Ref: latest.Last.Ref, State: evidence.PodGone},
	}
	if e = WithPast(e, asked, pods); !absent || missing.Unsure {
		e.State = latest.Last.State
		e.Notes = append(e.Notes, "The pod's state is the last that was recorded, as the node cannot tell: "+nodeErr.Error())
	}
	return e, nil
}

// recalled gives a pod that is gone the cause of its longest slow step, and that step's timeline once the node has none.
func recalled(e view.Explanation, longest history.Record) view.Explanation {
	if e.Cause = &longest.Cause; len(e.Timeline) == 0 {
		e.Timeline, e.TraceID = slices.Clone(longest.Timeline), longest.TraceID
		for i, s := range e.Timeline {
			e.Timeline[i].StartUnknown = s.StartUnknown || s.Outcome == ""
		}
	}
	e.Notes = append(slices.Clone(e.Notes), "The cause is that of "+string(longest.Step)+", the pod's longest slow step, from the history. The evidence is of that time, so there is no advice.")
	return e
}

// namesakes tells of other pods with the same name, and how to ask for the latest three.
func namesakes(others []history.Past, latest bool, zone *time.Location) string {
	var list []string
	for _, p := range slices.Backward(others[max(len(others)-3, 0):]) {
		s := p.Longest
		list = append(list, fmt.Sprintf("%s (%s, %s)", s.Ref.UID, s.Since.In(zone).Format(time.DateTime), s.Cause.Code))
	}
	if more := len(others) - len(list); more > 0 {
		list = append(list, fmt.Sprintf("and %d more", more))
	}
	text := "Several pods had this name"
	if latest {
		text += ", and this is the latest"
	}
	return text + `. For another that was slow, give "crilens explain" its UID: ` + strings.Join(list, ", ")
}

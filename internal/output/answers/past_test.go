package answers

import (
	"testing"
	"time"

	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

func TestARecalledPodIsGoneOnlyIfTheAPIServerAgrees(t *testing.T) {
	var last history.Record
	last.Ref, last.State = view.PodRef{Namespace: "shop", Name: "web", UID: "1"}, evidence.PodStarting
	for unsure, want := range map[bool]evidence.PodState{false: evidence.PodGone, true: evidence.PodStarting} {
		e, err := FromPast("web", []history.Past{{Last: last, Longest: last}}, &view.NoSuchPod{Name: "web", Unsure: unsure}, time.Now())
		if err != nil || e.State != want {
			t.Errorf("unsure: %t. The pod is %s, want %s: %v", unsure, e.State, want, err)
		}
	}
}

func TestHistoryLeavesTheNodesOwnTimelineAlone(t *testing.T) {
	var slow history.Record
	slow.Cause.Code, slow.TraceID, slow.Timeline = "init-running", "start", []view.Step{{Step: "InitContainer"}}
	gone := view.Explanation{Pod: view.Pod{State: evidence.PodGone}}
	gone.TraceID, gone.Timeline = "termination", []view.Step{{Step: "StopContainer"}}
	e := WithPast(gone, "web", []history.Past{{Last: slow, Longest: slow}})
	if e.Cause.Code != "init-running" || e.TraceID != "termination" || e.Timeline[0].Step != "StopContainer" {
		t.Errorf("%+v", e)
	}
}

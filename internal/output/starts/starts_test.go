package starts

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

func TestChangeIsPutDownToItsStepWorkloadAndNodes(t *testing.T) {
	const week = 7 * 24 * time.Hour
	list := view.StartList{Header: view.Header{Time: time.Unix(1e9, 0)}}
	for i := range 400 {
		s := view.Start{Workload: []string{"web", "db"}[i%2], Node: fmt.Sprint("n", i/2%4), Ready: list.Time.Add(-time.Hour - time.Duration(i/200)*week).Unix()}
		s.Millis[slices.Index(view.StartSteps[:], step.Readiness)] = 2000 + int64(i%200)
		if i < 200 && s.Workload == "web" && s.Node == "n1" {
			s.Millis[slices.Index(view.StartSteps[:], step.PullImage)] = 40_000
		}
		list.Starts = append(list.Starts, s)
	}
	// This one is in neither period.
	list.Starts = append(list.Starts, view.Start{Workload: "web", Ready: list.Time.Add(-week / 2).Unix()})
	groups := Query{Since: list.Time.Add(-24 * time.Hour), By: "workload", Compare: week}.Answer(list).Groups
	web, db := groups[0], groups[1]
	if c := web.Change; web.Name != "web" || c == nil || c.Step != step.PullImage || c.Seconds != 10 || !slices.Equal(c.Nodes, []string{"n1"}) {
		t.Errorf("%+v, %+v", web, c)
	}
	if web.Count != 100 || web.Before.Count != 100 || web.P95Seconds < 42 || web.MedianSeconds > 2.2 || web.MeanSeconds != web.Steps[step.PullImage]+web.Steps[step.Readiness] {
		t.Errorf("%+v, before %+v", web.StartTimes, web.Before)
	}
	if db.Change != nil || db.Before == nil {
		t.Errorf("%+v", db)
	}
}

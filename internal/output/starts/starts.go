// Package starts says where the time of pods' starts goes, and what has changed. It does no I/O.
package starts

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/view"
)

// Keys has the ways to group starts.
var Keys = map[string]func(*view.Start) string{
	"workload": func(s *view.Start) string { return s.Workload },
	"image":    func(s *view.Start) string { return s.Image },
	"node":     func(s *view.Start) string { return s.Node },
}

// A Query asks for the starts that have ended since a time.
type Query struct {
	Since time.Time
	// By is one of Keys.
	By string
	// Compare, if not zero, sets them against the same period that much earlier.
	Compare time.Duration
}

// Earliest is how far back the query reaches.
func (q Query) Earliest() time.Time { return q.Since.Add(-q.Compare) }

// Answer sums up the list. Its time ends the period.
func (q Query) Answer(list view.StartList) view.Starts {
	now, before, key := map[string][]*view.Start{}, map[string][]*view.Start{}, Keys[q.By]
	for i := range list.Starts {
		s := &list.Starts[i]
		if s.Ready >= q.Since.Unix() {
			now[key(s)] = append(now[key(s)], s)
		}
		if q.Compare > 0 && s.Ready >= q.Earliest().Unix() && s.Ready < list.Time.Add(-q.Compare).Unix() {
			before[key(s)] = append(before[key(s)], s)
		}
	}
	answer := view.Starts{Header: list.Header, By: q.By, Since: q.Since, CompareSeconds: q.Compare.Seconds(), Groups: []view.StartGroup{}}
	for name, group := range now {
		g := view.StartGroup{Name: name, StartTimes: timesOf(group)}
		if len(before[name]) > 0 {
			g.Before = new(timesOf(before[name]))
			g.Change = changeOf(g, group, before[name])
		}
		answer.Groups = append(answer.Groups, g)
	}
	changed := func(g view.StartGroup) float64 { return math.Abs(cmp.Or(g.Change, &view.StartChange{}).Seconds) }
	slices.SortFunc(answer.Groups, func(a, b view.StartGroup) int {
		return cmp.Or(cmp.Compare(changed(b), changed(a)), cmp.Compare(b.MedianSeconds, a.MedianSeconds), cmp.Compare(a.Name, b.Name))
	})
	return answer
}

func timesOf(group []*view.Start) view.StartTimes {
	var sums [len(view.StartSteps)]int64
	whole := make([]int64, len(group))
	for i, s := range group {
		for j, millis := range s.Millis {
			sums[j] += millis
			whole[i] += millis
		}
	}
	slices.Sort(whole)
	percentile := func(p int) float64 { return float64(whole[(len(whole)*p+99)/100-1]) / 1000 }
	t := view.StartTimes{Count: len(group), MedianSeconds: percentile(50), P95Seconds: percentile(95), Steps: map[step.Name]float64{}}
	for j, sum := range sums {
		if mean := float64(sum/int64(len(group))) / 1000; mean > 0 {
			t.Steps[view.StartSteps[j]], t.MeanSeconds = mean, t.MeanSeconds+mean
		}
	}
	return t
}

// changeOf finds the step that has changed most. Less than a second, or a tenth of the start, is noise.
func changeOf(g view.StartGroup, now, before []*view.Start) *view.StartChange {
	delta := func(name step.Name) float64 { return g.Steps[name] - g.Before.Steps[name] }
	name := slices.MaxFunc(view.StartSteps[:], func(a, b step.Name) int { return cmp.Compare(math.Abs(delta(a)), math.Abs(delta(b))) })
	if math.Abs(delta(name)) < max(1, g.Before.MeanSeconds/10) {
		return nil
	}
	change, nodes, earlier := &view.StartChange{Step: name, Seconds: delta(name), Nodes: []string{}}, byNode(now), byNode(before)
	for _, node := range slices.Sorted(maps.Keys(nodes)) {
		was := g.Before.Steps[name]
		if len(earlier[node]) > 0 {
			was = timesOf(earlier[node]).Steps[name]
		}
		if (timesOf(nodes[node]).Steps[name]-was)/change.Seconds >= 0.5 {
			change.Nodes = append(change.Nodes, node)
		}
	}
	return change
}

func byNode(group []*view.Start) map[string][]*view.Start {
	nodes := map[string][]*view.Start{}
	for _, s := range group {
		nodes[s.Node] = append(nodes[s.Node], s)
	}
	return nodes
}

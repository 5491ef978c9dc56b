package decide

import (
	"cmp"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/pod/timeline"
)

const (
	// MinGap is the least time from one inspection to the next, unless somebody is asking.
	MinGap = 900 * time.Millisecond
	// maxGap is the most that a step goes without one, until its fault is known. What a collector has seen twice must still be recent.
	maxGap = 10 * time.Second
	// FirstAfter is the age from which a step is inspected. Healthy steps are over by then, and cost nothing.
	FirstAfter = 5 * time.Second
	// progressGap is for a step with progress to measure, and for a node with a problem.
	progressGap = 2 * time.Second
	// idleGap is how often an idle node is listed, for pods that the API and the runtime disagree about.
	idleGap = 20 * time.Second
	// A step is urgent from Lead before a report or a cut is due, as some causes take three inspections to prove, and
	// until one has begun followUp after that.
	Lead, followUp = 3500 * time.Millisecond, 1500 * time.Millisecond

	// Fresh is the age up to which an inspection of a step with progress still shows its present state.
	Fresh = progressGap + evidence.InspectionLimit
	// A node may be busy once more than a crowd of pods are in a step. Only the oldest few of them are inspected then.
	crowd, oldestFew = 10, 3
)

// Priority says how much an inspection is needed.
type Priority int

// The priorities.
const (
	None Priority = iota
	Routine
	Urgent
	// Asked is for somebody who waits for the answer.
	Asked
)

// share is the budget: the part of one core that inspections of each priority may take.
var share = map[Priority]float64{Routine: 0.025, Urgent: 0.2}

// Scheduler says when to inspect which steps. One inspection serves all steps that have run long, and its cost puts
// off the next. It does no I/O, and is not safe for concurrent use.
type Scheduler struct {
	requested Priority
	running   bool
	began     time.Time
	cost      time.Duration
	// passed is when a pod last got through each step, and under no name through any.
	passed map[step.Name]time.Time
	// crowded is when more than a crowd were last in steps that are in time.
	crowded time.Time
}

// StepEnded notes a pod that has got through a step.
func (s *Scheduler) StepEnded(ended *timeline.Step) {
	if s.passed == nil {
		s.passed = map[step.Name]time.Time{}
	}
	if ended.Outcome == step.OK && ended.Name.Is(step.Lifecycle) && ended.End.After(s.passed[""]) {
		s.passed[ended.Name], s.passed[""] = ended.End, ended.End
	}
}

// busy reports whether many pods are in steps that are in time, while others keep getting through theirs. The node is
// then not stuck, and inspections would only add to its load.
func (s *Scheduler) busy(live []*timeline.Clock, now time.Time) bool {
	inTime := 0
	for _, c := range live {
		if c.Step.Is(step.Lifecycle) && !c.Expected() && !c.Over(now) {
			inTime++
		}
	}
	if inTime > crowd {
		s.crowded = now
	}
	// The first of a crowd take a while to get through anything, and the last few are as slow as the rest.
	return now.Sub(s.passed[""]) < maxGap && now.Sub(s.crowded) < FirstAfter
}

// Request asks for an inspection although no step may be due for one.
func (s *Scheduler) Request(p Priority) { s.requested = max(s.requested, p) }

// Requested reports whether a request is waiting.
func (s *Scheduler) Requested() bool { return s.requested != None }

// Running reports whether an inspection has begun and not ended.
func (s *Scheduler) Running() bool { return s.running }

// Begin returns the steps to inspect now; ok is false if it is not the time for an inspection. unhealthy is set while
// there are signs of a problem that belongs to no step. Each inspection that begins must be ended with End, and
// noted in findings.
func (s *Scheduler) Begin(t *timeline.Timeline, findings *Findings, unhealthy bool, now time.Time) (clocks []*timeline.Clock, ok bool) {
	priority, since := s.requested, now.Sub(s.began)
	if s.running || priority < Asked && since < MinGap {
		return nil, false
	}
	if since >= idleGap || unhealthy && since >= progressGap {
		priority = max(priority, Routine)
	}
	live := slices.DeleteFunc(slices.Collect(t.Clocks()), func(c *timeline.Clock) bool { return !c.Live(now) })
	busy := s.busy(live, now)
	if busy {
		slices.SortFunc(live, func(a, b *timeline.Clock) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.ID, b.ID)) })
	}
	ahead := 0
	for _, c := range live {
		f := findings.Of(c)
		own, ridesAlong := priorityOf(c, f, now), !f.At.IsZero()
		// A step that nobody gets through keeps the inspections before its budget, and a pull those for its progress.
		if busy && !c.Expected() && (now.Sub(s.passed[c.Step]) < FirstAfter || own != Urgent) && !c.Step.Is(step.HasProgress) {
			own, ridesAlong = busyPriority(c, f, ahead, now), false
			if f.settled() == 0 {
				ahead++
			}
		}
		if own != None || ridesAlong || s.requested == Asked && (c.Step.Is(step.Lifecycle) || now.Sub(c.Since) > time.Second) {
			priority, clocks = max(priority, own), append(clocks, c)
		}
	}
	if priority == None || priority < Asked && since < min(time.Duration(float64(s.cost)/share[priority]), maxGap) {
		return nil, false
	}
	s.running, s.began, s.requested = true, now, None
	return clocks, true
}

// End charges the CPU time that the inspection took, and returns when it began.
func (s *Scheduler) End(cost time.Duration) (began time.Time) {
	s.running, s.cost = false, cost
	return s.began
}

// awaitsNothing reports whether the step is a back-off, or a poll or a probe that will need no inspection before a resting
// observer next reads the relay. An ordinary node nearly always has one in flight.
func awaitsNothing(c *timeline.Clock, now time.Time) bool {
	return c.Expected() || !c.Step.Is(step.Lifecycle) && priorityOf(c, Finding{}, now.Add(step.RestPace)) == None
}

// steady reports whether a resting observer keeps up with the step: its inspections are far apart, and nothing is due.
func steady(c *timeline.Clock, f Finding, now time.Time) bool {
	near := func(at time.Time) bool { return at.Sub(now).Abs() < Lead+step.RestPace }
	return !f.At.IsZero() && gapOf(c, f, now) > progressGap && !slices.ContainsFunc(milestones(c, false, now), near)
}

// gapOf has a step inspected less often as it ages, and as a fault stands.
func gapOf(c *timeline.Clock, f Finding, now time.Time) time.Duration {
	switch {
	// Only a fresh inspection lets a pull be cut for standing still.
	case c.Progressing(), now.Sub(f.hold.advanced) < maxGap, c.Step.Is(step.HasProgress) && len(c.Open) > 0 && c.Pod.Policy().PullStall > 0:
		return progressGap
	case c.Expected() && c.Pod.API == f.Seen.API:
		return idleGap
	}
	return max(min(now.Sub(f.first)/4, maxGap), min(f.settled(), idleGap))
}

// priorityOf has a step inspected after its gap, and in time for each report.
func priorityOf(c *timeline.Clock, f Finding, now time.Time) Priority {
	age, lead, until := now.Sub(c.Since), Lead, followUp
	// A fault that is known only has to be checked, once before each report.
	if f.settled() >= Lead {
		lead, until = MinGap, -followUp
	}
	switch {
	case age < MinGap:
		return None
	case slices.ContainsFunc(milestones(c, f.At.IsZero(), now), func(at time.Time) bool {
		return !now.Before(at.Add(-lead)) && f.At.Before(at.Add(until))
	}):
		return Urgent
	case f.At.IsZero() && age < FirstAfter, !c.Step.Is(step.Lifecycle) && age < c.Last.Granted, now.Sub(f.At) < gapOf(c, f, now):
		return None
	}
	return Routine
}

// busyPriority is priorityOf on a busy node, for a step that has that many older ones ahead. One that passes its budget is
// warned of at once. Most of those soon get through, so the inspections for its cause come a little later.
func busyPriority(c *timeline.Clock, f Finding, ahead int, now time.Time) Priority {
	budget, budgeted := time.Duration(0), false
	// One inspection amid the load may not reach a pod, so a wait stays in doubt until a fault is proven.
	if all := budgets(c, f.settled() == 0); len(all) > 0 {
		budget, budgeted = slices.Min(all), true
	}
	switch late := c.Counted(now) - budget - Lead; {
	case budgeted && late >= 0 && f.At.Before(now.Add(Lead-late-followUp)):
		return Urgent
	case now.Sub(f.At) >= maxGap && (budgeted && late >= 0 || ahead < oldestFew && now.Sub(c.Since) >= max(idleGap, budget/2)):
		return Routine
	}
	return None
}

// budgets are those that the step may pass. An inspection may show a wait that is in doubt to be another step, with a
// shorter one. Of the calls of a start, a pod with no sandbox can only be in the first.
func budgets(c *timeline.Clock, inDoubt bool) (all []time.Duration) {
	add := func(budget time.Duration, ok bool) {
		if ok {
			all = append(all, budget)
		}
	}
	add(c.Budget())
	if inDoubt && c.IsWait() && c.Last.Granted == 0 {
		for _, name := range append(step.With(step.Assumed|step.Starts), step.PullQueue) {
			if c.Last.SandboxID != "" || name == step.RunPodSandbox || !name.Is(step.Starts) {
				add(c.Pod.Policy().Budget(string(name)))
			}
		}
	}
	return all
}

// milestones are the moments at which something may have to be said or done about the step.
func milestones(c *timeline.Clock, uninspected bool, now time.Time) (at []time.Time) {
	policy := c.Pod.Policy()
	for _, budget := range budgets(c, uninspected) {
		if !c.Excused() {
			at = append(at, c.Due(budget, now))
		}
	}
	for _, call := range c.InFlight() {
		if call.Name.Is(step.Stops) && call.Granted > 0 {
			at = append(at, call.Start.Add(call.Granted)) // why it has to be killed
		}
		if deadline, ok := policy.Deadline(string(call.Name)); ok {
			at = append(at, call.Start.Add(call.Granted+deadline))
		}
	}
	if c.Abandoned != nil {
		at = append(at, c.Abandoned.End.Add(Lead)) // whether the runtime has let go
	}
	if uninspected && c.Pod.Ref.UID == "" && c.Last.ContainerID+c.Last.SandboxID != "" {
		at = append(at, c.Since) // the runtime's lists say whose call it is
	}
	return at
}

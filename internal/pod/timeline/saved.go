package timeline

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// maxSavedCalls is how many of a pod's latest calls another observer gets.
	maxSavedCalls = 64
	// idLength gives an ID 60 bits.
	idLength = 12
	// InheritFor is for how long what an observer saved is of use.
	InheritFor = 2 * time.Minute
)

// Saved is what another observer needs to go on with the steps that this one was timing. The relay has the calls in
// flight, but only the latest of those that have ended, and nothing of a wait.
type Saved struct {
	Calls []SavedCall
	Waits []SavedWait
	// Attempts has the latest attempt of each step that makes calls.
	Attempts []SavedAttempt
}

// SavedAttempt ties a call to its step.
type SavedAttempt struct {
	Call step.CallKey
	Step step.ID
}

// SavedCall is a call that has ended.
type SavedCall struct {
	Key        step.CallKey
	Call       step.Call
	Start, End time.Time
}

// SavedWait is a wait that was going on.
type SavedWait struct {
	ID  step.ID
	Key WaitKey
	// Name is what evidence has shown the wait to be.
	Name                  step.Name
	Stage                 int
	Attempt               uint32
	Since, BudgetStartsAt time.Time
	StartUnknown          bool
}

// WaitKey names a wait in the same way for every observer.
type WaitKey struct {
	UID       string
	Step      step.Name // as it was first assumed
	Container string
}

// newID returns the ID of the step that begins with s. Observers that see the same call agree on it.
func newID(s *Step) step.ID {
	if s.Call == nil {
		return step.ID(rand.Text()[:idLength])
	}
	sum := sha256.Sum256(fmt.Append(nil, s.Key, s.Call.Start))
	return step.ID(base32.StdEncoding.EncodeToString(sum[:])[:idLength])
}

// Save returns the pods that are in a step. The result shares nothing that changes.
func (t *Timeline) Save() (saved Saved) {
	// An inherited wait is seen to go on only once the API server has answered.
	awaited := map[string]bool{}
	for _, w := range t.inherited {
		saved.Waits, awaited[w.Key.UID] = append(saved.Waits, w), true
	}
	for _, p := range t.pods {
		if !slices.ContainsFunc(p.clocks, func(c *Clock) bool { return c.observed }) && !awaited[p.Ref.UID] {
			continue
		}
		var calls []SavedCall
		for _, phase := range p.Phases {
			for _, s := range phase.Steps {
				if s.Call != nil && !s.End.IsZero() && !s.Lost {
					calls = append(calls, SavedCall{s.Key, *s.Call, s.Start, s.End})
				}
			}
		}
		slices.SortFunc(calls, func(a, b SavedCall) int { return a.Start.Compare(b.Start) })
		saved.Calls = append(saved.Calls, calls[max(len(calls)-maxSavedCalls, 0):]...)
		if w := p.wait; w != nil && w.Clock != nil {
			saved.Waits = append(saved.Waits, SavedWait{
				ID: w.Clock.ID, Key: p.keyOf(w.basis), Name: w.Name, Stage: w.basis.stage, Attempt: w.basis.attempt,
				Since: w.Clock.Since, BudgetStartsAt: w.Clock.budgetStartsAt, StartUnknown: w.Clock.StartUnknown,
			})
		}
		for _, c := range p.clocks {
			if !c.IsWait() {
				saved.Attempts = append(saved.Attempts, SavedAttempt{c.Last.Key, c.ID})
			}
		}
	}
	return saved
}

// Inherit takes over what another observer saved at that time. Its calls come back through WithSavedCalls.
func (t *Timeline) Inherit(saved Saved, at time.Time) {
	t.inherited, t.savedCalls, t.inheritedAt = map[WaitKey]SavedWait{}, map[step.CallKey]bool{}, at
	for _, a := range saved.Attempts {
		t.continued[a.Call] = a.Step
	}
	for _, w := range saved.Waits {
		t.inherited[w.Key] = w
	}
	for _, s := range saved.Calls {
		begun := s.Call
		begun.End, t.savedCalls[s.Key] = nil, true
		t.replay = append(t.replay, step.Change{Key: s.Key, Call: begun, At: s.Start, Replayed: true},
			step.Change{Key: s.Key, Call: s.Call, At: s.End, Replayed: true})
	}
}

func (p *Pod) keyOf(w wait) WaitKey { return WaitKey{p.Ref.UID, w.name, w.container} }

// inheritedWait returns the saved wait that w goes on from, unless the pod has made a call since.
func (t *Timeline) inheritedWait(p *Pod, w wait) (SavedWait, bool) {
	saved, ok := t.inherited[p.keyOf(w)]
	return saved, ok && !w.unknown && saved.Stage == w.stage && saved.Attempt == w.attempt && (p.last == nil || p.last.End.Before(t.inheritedAt))
}

// resume puts a wait that has just begun in the state in which another observer left it.
func (t *Timeline) resume(s *Step, saved SavedWait) {
	delete(t.inherited, saved.Key)
	c := s.Clock
	c.ID, c.Since, c.budgetStartsAt = cmp.Or(saved.ID, c.ID), saved.Since, saved.BudgetStartsAt
	s.rename(cmp.Or(saved.Name, s.Name))
}

// WithSavedCalls joins the inherited calls to the changes of one read of a relay, which may still have some of them. It
// returns each call once, in order of time. The first read gets all the inherited ones.
func (t *Timeline) WithSavedCalls(read []step.Change) []step.Change {
	all := append(t.replay, slices.DeleteFunc(read, func(c step.Change) bool { return t.savedCalls[c.Key] })...)
	t.replay = nil
	slices.SortStableFunc(all, func(a, b step.Change) int { return a.At.Compare(b.At) })
	return all
}

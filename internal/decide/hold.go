package decide

import (
	"cmp"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/timeline"
)

// This file alone decides how long a cause stays. Events, conditions, spans, metrics, answers and the history all repeat
// the cause that stands.

// holdFor is how long a cause stays after its second miss. One bad sample always costs two: the next inspection sees the
// wait as a new one, however much later it comes, and only a third can show that it lasts.
const holdFor = 3 * time.Second

// hold is what keeps a cause standing while inspections find another.
type hold struct {
	// proven is the latest inspection that proved the cause, and missed and missedAgain the first two that could have
	// since, and did not.
	proven, missed, missedAgain time.Time
	// since is the first inspection that proved it.
	since time.Time
	// awaitsRetry is set once the attempt that showed the cause is over.
	awaitsRetry bool
	// done is the step's progress at the latest inspection, and advanced when that last was more than before.
	done     int64
	advanced time.Time
}

// weigh sets what an inspection found against the cause that stands, and returns the one that stands from now on.
//
// A deeper cause takes over at once. A cause clears after three misses over at least 3 s. An inspection is no miss if it
// could not have shown the cause, because that takes an attempt which is yet to come, or to get as far.
func (h *hold) weigh(c *timeline.Clock, standing *diagnose.Cause, found diagnose.Cause, at time.Time) diagnose.Cause {
	advanced := false
	if found.Progress != nil {
		advanced, h.done = found.Progress.Done > h.done, found.Progress.Done
	}
	if advanced {
		h.advanced = at
	}
	switch {
	case standing == nil || standing.Code == diagnose.Unknown || standing.Code == found.Code:
	case h.tooEarly(c, *standing, found, advanced, at):
		if h.awaitsRetry || standing.Is(diagnose.Symptom|diagnose.Silent) {
			return *standing
		}
		h.awaitsRetry = true
		return standing.OfEarlierAttempt(found)
	case standing.DeeperThan(found) && !standing.Is(diagnose.Silent) && h.outlastsMiss(at):
		return *standing
	}
	if standing == nil || standing.Code != found.Code || standing.Culprit != found.Culprit {
		h.since = at
	}
	*h = hold{proven: at, since: h.since, done: h.done, advanced: h.advanced}
	return found
}

// outlastsMiss notes an inspection that could have proven the cause and did not, and reports whether the cause stays.
func (h *hold) outlastsMiss(at time.Time) bool {
	if !h.missed.IsZero() {
		h.missedAgain = cmp.Or(h.missedAgain, at)
	}
	h.missed = cmp.Or(h.missed, at)
	return at.Sub(cmp.Or(h.missedAgain, at)) < holdFor
}

func (h hold) fading() bool { return !h.missed.IsZero() }

// tooEarly reports whether it takes another attempt, or more of this one, to tell that the cause has gone.
func (h *hold) tooEarly(c *timeline.Clock, standing, found diagnose.Cause, advanced bool, at time.Time) bool {
	if c.IsWait() {
		// No relay sees these attempts. What is found instead must say no more than that the same thing is awaited.
		sameWait := found.Volume == standing.Volume && found.Culprit == "" && (found.Volume != "" || found.Is(diagnose.Symptom))
		return sameWait && at.Sub(h.proven) < standing.RetriedWithin
	}
	// A symptom says nothing against a fault, and the lack of a cause nothing against a failed call.
	shallow := found.Code == diagnose.Unknown || found.Is(diagnose.Symptom) && standing.IsFault()
	retried := c.Last.Start.After(h.proven)
	switch {
	case c.Failed == nil:
		return false
	case len(c.Open) == 0:
		return shallow && !retried
	case retried && standing.Is(diagnose.Stalled) && found.Progress != nil:
		return !advanced && (found.Progress.Total == 0 || found.Progress.Done < found.Progress.Total)
	}
	return shallow && retried && at.Sub(c.Last.Start) < diagnose.ProvenWithin
}

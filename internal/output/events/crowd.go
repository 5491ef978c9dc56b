package events

import (
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/crilens/crilens/internal/decide"
	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// The Node gets events of their own for this many pods at once that have the same news, and one more every
	// crowdEvery. The others share one event.
	crowdBurst = 10
	crowdEvery = 15 * time.Second
	// crowdMemory is how many of each kind's events are remembered, so that their updates follow them.
	crowdMemory = 256
)

// crowd keeps many pods with the same trouble from flooding the Node. Its keys come from fixed vocabularies.
type crowd map[kind]*queueOfKind

type kind struct {
	reason decide.Reason
	step   step.Name
	cause  diagnose.Code
}

type queueOfKind struct {
	limit    *rate.Limiter
	admitted map[string]bool
	others   int32
}

// admit returns the delivery, or in its place an update of the event that the rest of its kind share.
func (c crowd) admit(d Delivery) Delivery {
	k := kind{d.Reason, d.Step, d.Cause}
	q := c[k]
	if q == nil {
		q = &queueOfKind{limit: rate.NewLimiter(rate.Every(crowdEvery), crowdBurst), admitted: map[string]bool{}}
		c[k] = q
	}
	if id := d.id(); q.admitted[id] || d.Count <= 1 && q.limit.AllowN(d.At, 1) {
		if len(q.admitted) >= crowdMemory {
			clear(q.admitted)
		}
		q.admitted[id] = true
		return d
	}
	q.others++
	d.Notification = decide.Notification{
		Reason: d.Reason, Step: d.Step, Topic: "others " + string(d.Cause), Cause: d.Cause, Count: q.others,
		ForNode: fmt.Sprintf("(combined from many pods) pod %s: %s", d.Pod, d.ForNode),
	}
	return d
}

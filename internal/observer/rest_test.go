package observer

import (
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/feed"
	"github.com/crilens/crilens/internal/step"
	"github.com/crilens/crilens/internal/timeline"
)

func TestTheObserverRestsOnlyWhileNothingGoesOn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	h := newHangingCall(t, "")
	// A pod would go on to its next step, so the call is the node's.
	cfg, err := config.Parse("test", nil)
	if err != nil {
		t.Fatal(err)
	}
	h.relays, h.timeline, h.call = newRelays(), timeline.New(cfg, h.observer), feed.Call{Method: "Status"}
	h.timeline.Apply(feed.Change{Call: h.call, At: h.now})
	reader := &cuts{wake: make(chan struct{}, 1)}
	h.relays.followed[1] = reader
	expect := func(when string, after time.Duration, resting bool, threads int) {
		t.Helper()
		h.now = h.now.Add(after)
		h.timeline.Advance(h.now)
		if h.relax(h.now); h.relays.resting.Load() != resting || runtime.GOMAXPROCS(0) != threads {
			t.Fatalf("%s: resting is %t, with %d threads", when, h.relays.resting.Load(), runtime.GOMAXPROCS(0))
		}
	}
	expect("with a call in flight", time.Minute, false, 2)
	h.end(step.OK)
	expect("once it has ended", time.Second, true, 2)
	expect("later", settleAfter, true, 1)

	h.looks.waiting = append(h.looks.waiting, make(chan struct{}))
	expect("with a question waiting", 0, false, 2)
	if len(reader.wake) == 0 {
		t.Error("the question waits for the next read")
	}
}

func TestACrowdPutsOffOnlyTheLooksThatNoReportNeeds(t *testing.T) {
	for _, c := range []struct {
		steps      int
		age, since time.Duration
		want       bool
	}{
		{steps: 1, age: 6 * time.Second, since: time.Second, want: true},
		{steps: 110, age: 6 * time.Second, since: time.Second, want: false},
		{steps: 1100, age: 6 * time.Second, since: firstLook, want: true},
		{steps: 110, age: 28 * time.Second, since: time.Second, want: true}, // its budget is 30s
	} {
		h := newHangingCall(t, "")
		h.FeedDir = "feed"
		now := h.now.Add(c.age)
		h.looks = looks{steps: c.steps, began: now.Add(-c.since)}
		if got := h.due(slices.Collect(h.timeline.Clocks())[0], now); got != c.want {
			t.Errorf("%+v: due is %t", c, got)
		}
	}
}

package observer

import (
	"slices"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/step"
	"github.com/crilens/crilens/internal/timeline"
)

func TestCallThatKeepsPaceIsLookedAtOnlyForAReport(t *testing.T) {
	const budget = "budgets: {RunPodSandbox: 10s}"
	for name, tc := range map[string]struct {
		config         string
		peer           step.Name
		peers          int
		took, ago, age time.Duration
		due            bool
	}{
		"all are as slow":         {budget, step.StartContainer, enoughPeers, 7 * time.Second, 0, 9 * time.Second, false},
		"it is left behind":       {budget, step.StartContainer, enoughPeers, 2 * time.Second, 0, 9 * time.Second, true},
		"too few are as slow":     {budget, step.StartContainer, enoughPeers - 1, 7 * time.Second, 0, 9 * time.Second, true},
		"none succeeds any more":  {budget, step.StartContainer, enoughPeers, 7 * time.Second, peerWindow, 9 * time.Second, true},
		"only pulls are as slow":  {budget, step.PullImage, enoughPeers, 7 * time.Second, 0, 9 * time.Second, true},
		"it passes its budget":    {budget, step.StartContainer, enoughPeers, 7 * time.Second, 0, 10 * time.Second, true},
		"its first event is due":  {"", step.StartContainer, enoughPeers, progressAfter, 0, progressAfter, true},
		"it is about to be cut":   {"enforce: {deadlines: {RunPodSandbox: 10s}}", step.StartContainer, enoughPeers, 7 * time.Second, 0, 9 * time.Second, true},
		"its budget is far ahead": {"", step.StartContainer, enoughPeers, 7 * time.Second, 0, 9 * time.Second, false},
	} {
		h := newHangingCall(t, tc.config)
		h.FeedDir = "not a snapshot"
		now := h.began.Add(tc.age)
		for range tc.peers {
			end := now.Add(-tc.ago)
			h.peers.note(&timeline.Step{Name: tc.peer, Outcome: step.OK, Start: end.Add(-tc.took), End: end})
		}
		if due := h.due(slices.Collect(h.timeline.Clocks())[0], now); due != tc.due {
			t.Errorf("%s: a look is due: %t, want %t", name, due, tc.due)
		}
	}
}

package integration

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	// callSlack is how much longer than a direct call one through crilens may take on a loaded machine.
	callSlack = 2 * time.Second
	// reconnectSlack is how far apart two clients may notice that the runtime has gone, or is back.
	reconnectSlack = time.Second
	// maxOutstanding keeps the comparison from adding to the load of a machine that is not keeping up.
	maxOutstanding = 4
)

// comparison makes one call at the same moments directly and through crilens.
type comparison struct {
	method  string
	stop    context.CancelFunc
	running sync.WaitGroup

	mu              sync.Mutex
	direct, proxied []timedCall
}

type timedCall struct {
	start, end time.Time
	err        error
}

func (c timedCall) took() time.Duration { return c.end.Sub(c.start) }

func (c timedCall) near(other timedCall, slack time.Duration) bool {
	return !other.start.After(c.end.Add(slack)) && !other.end.Before(c.start.Add(-slack))
}

func compareCalls(t *testing.T, n *lab.Node, method string, every time.Duration, call func(context.Context, lab.CRI) error) *comparison {
	ctx, stop := context.WithCancel(t.Context())
	c := &comparison{method: method, stop: stop}
	sides := map[*[]timedCall]lab.CRI{&c.direct: n.DialCRI(lab.RuntimeSocket), &c.proxied: n.DialCRI(lab.ProxySocket)}
	c.running.Go(func() {
		var outstanding atomic.Int64
		for ; ctx.Err() == nil; time.Sleep(every) {
			if outstanding.Load() > maxOutstanding {
				continue
			}
			outstanding.Add(2)
			for record, cri := range sides {
				c.running.Go(func() {
					defer outstanding.Add(-1)
					ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
					defer cancel()
					start := time.Now()
					err := call(ctx, cri)
					c.mu.Lock()
					defer c.mu.Unlock()
					*record = append(*record, timedCall{start, time.Now(), err})
				})
			}
		}
	})
	t.Cleanup(c.running.Wait)
	return c
}

// judge blames crilens for each call that failed or was slow while the direct calls around it were not.
func (c *comparison) judge(t *testing.T) {
	c.stop()
	c.running.Wait()
	var failed int
	var worst time.Duration
	for _, call := range c.proxied {
		var slowest time.Duration
		excused := false
		for _, direct := range c.direct {
			excused = excused || direct.err != nil && call.near(direct, reconnectSlack)
			if call.near(direct, 0) {
				slowest = max(slowest, direct.took())
			}
		}
		if call.err != nil {
			failed++
		}
		switch at := call.start.Format("15:04:05.000"); {
		case excused:
		case call.err != nil:
			t.Errorf("%s at %s failed only through crilens: %v", c.method, at, call.err)
		case call.took() > slowest+allowance(slowest):
			t.Errorf("%s at %s took %s through crilens, and at most %s directly", c.method, at, call.took(), slowest)
		default:
			worst = max(worst, call.took()-slowest)
		}
	}
	failedDirectly := len(slices.DeleteFunc(slices.Clone(c.direct), func(call timedCall) bool { return call.err == nil }))
	t.Logf("%s, %d times each way: %d failed directly and %d through crilens; median %s and %s; at worst %s slower than the direct calls beside it",
		c.method, len(c.proxied), failedDirectly, failed, medianTook(c.direct), medianTook(c.proxied), worst.Round(time.Millisecond))
	if failed > len(c.proxied)/2 {
		t.Errorf("most calls of %s failed, which leaves nothing to compare", c.method)
	}
}

// allowance is how much longer than the slowest direct call beside it a call through crilens may take.
func allowance(slowest time.Duration) time.Duration {
	if fullScale {
		return callSlack
	}
	// Among the other tests the runtime can be starved, and then takes seconds more over one call than over its twin.
	return max(callSlack, slowest/2)
}

func medianTook(calls []timedCall) time.Duration {
	slices.SortFunc(calls, func(a, b timedCall) int { return int(a.took() - b.took()) })
	return calls[len(calls)/2].took().Round(10 * time.Microsecond)
}

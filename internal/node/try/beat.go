package try

import (
	"context"
	"time"
)

// NextBeat fires at the next multiple of period, so that all who wait for one share a wake-up. Those are most of
// what an idle observer costs.
func NextBeat(period time.Duration) <-chan time.Time { return time.After(untilBeat(period)) }

func untilBeat(period time.Duration) time.Duration {
	return period - time.Duration(time.Now().UnixNano())%period
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Pause waits for the next beat, or until ctx ends.
func Pause(ctx context.Context, period time.Duration) { Sleep(ctx, untilBeat(period)) }

package try

import (
	"context"
	"time"
)

// NextBeat fires at the next multiple of period, so that all who wait for one share a wake-up. Those are most of
// what an idle observer costs.
func NextBeat(period time.Duration) <-chan time.Time {
	return time.After(period - time.Duration(time.Now().UnixNano())%period)
}

// Pause waits for the next beat, or until ctx ends.
func Pause(ctx context.Context, period time.Duration) {
	select {
	case <-ctx.Done():
	case <-NextBeat(period):
	}
}

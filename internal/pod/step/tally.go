package step

import (
	"slices"
	"time"
)

// Bounds are the upper bounds, in seconds, of the buckets of every duration histogram. They are part of the protocol.
var Bounds = [...]float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600}

// Tally counts calls that were too quick and too ordinary to be listed one by one.
type Tally struct {
	Method  Name          `json:"method"`
	Outcome Outcome       `json:"outcome"`
	Sum     time.Duration `json:"sum"`
	// Buckets are not cumulative. The last is for durations past all Bounds.
	Buckets [len(Bounds) + 1]uint64 `json:"buckets"`
}

// Add counts one call.
func (t *Tally) Add(d time.Duration) {
	i, _ := slices.BinarySearch(Bounds[:], d.Seconds())
	t.Buckets[i]++
	t.Sum += d
}

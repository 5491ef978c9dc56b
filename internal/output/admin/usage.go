package admin

import (
	"os"
	"runtime"
	"runtime/metrics"
)

// Usage is what is still live in a process after a garbage collection, so that a leak can be told from garbage.
type Usage struct {
	PID        int    `json:"pid"`
	Goroutines int    `json:"goroutines"`
	HeapBytes  uint64 `json:"heapBytes"`
}

// Measure collects garbage first, so it is for when somebody asks, not for each scrape.
func Measure() Usage {
	runtime.GC()
	runtime.GC() // a sync.Pool gives up its buffers only at the second
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	return Usage{PID: os.Getpid(), Goroutines: runtime.NumGoroutine(), HeapBytes: live[0].Value.Uint64()}
}

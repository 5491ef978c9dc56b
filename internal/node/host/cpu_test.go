package host

import (
	"testing"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

func TestCPUUse(t *testing.T) {
	const ms = time.Millisecond
	var r cpuRecord
	began := time.Now()
	read := func(second int, sleeps uint64, ran, waited time.Duration) evidence.CPUUse {
		scan := threadScan{
			at:      began.Add(time.Duration(second) * time.Second),
			threads: []thread{{Thread: proc.Thread{TID: 7, Status: proc.Status{State: 'R', Sleeps: sleeps}}}},
		}
		periods := int64(10 * second)
		r = r.add(scan, map[int]proc.Schedule{7: {Ran: ran, Waited: waited}}, map[string]evidence.Quota{
			"pod": {Millicores: 500, Periods: periods, Throttled: 900}, "container": {Millicores: 50, Periods: periods, Throttled: periods},
		})
		return r.use()
	}
	if got := read(0, 1, time.Hour, time.Hour); got != (evidence.CPUUse{}) {
		t.Errorf("one reading gives %+v", got)
	}
	want := evidence.CPUUse{Over: 2000 * ms, Waited: 2000 * ms, Quota: evidence.Quota{File: "container", Millicores: 50, Periods: 20, Throttled: 20}}
	if got := read(2, 1, time.Hour, time.Hour); got != want {
		t.Errorf("a thread that never left the queue: got %+v, want %+v", got, want)
	}
	if got := read(3, 2, time.Hour+100*ms, time.Hour+2900*ms); got.Ran != 100*ms || got.Waited != 2900*ms {
		t.Errorf("once the kernel has counted that wait too: %+v", got)
	}
	if got := read(10, 50, time.Hour+110*ms, time.Hour+2920*ms); got.Over != 7000*ms || got.Waited != 20*ms {
		t.Errorf("after it has mostly slept: %+v", got)
	}
}

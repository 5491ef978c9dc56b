package host

import (
	"slices"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// cpuWindow is how far back a process's use of CPU is measured, if it was read that often.
const cpuWindow = 6 * time.Second

// cpuRecord is what a process's latest readings show of its use of CPU. It is not changed once made.
type cpuRecord struct {
	// samples are oldest first. The fields below are from the last.
	samples []cpuSample
	threads map[int]proc.Schedule
	// runnable has how often each thread that was runnable had gone to sleep.
	runnable map[int]uint64
}

type cpuSample struct {
	at time.Time
	// Schedule is the sum over all threads, since the first reading.
	proc.Schedule
	quotas map[string]evidence.Quota
}

// mayWantCPU spares the reading of each thread of a process that only sleeps.
func (s threadScan) mayWantCPU(before threadScan) bool {
	runs := func(t thread) bool { return t.State == 'R' }
	return before.cpu.use().Waited > 0 || slices.ContainsFunc(s.threads, runs) || slices.ContainsFunc(before.threads, runs)
}

func (r cpuRecord) add(scan threadScan, threads map[int]proc.Schedule, quotas map[string]evidence.Quota) cpuRecord {
	next := cpuRecord{threads: threads, runnable: map[int]uint64{}}
	for _, t := range scan.threads {
		if t.State == 'R' {
			next.runnable[t.TID] = t.Sleeps
		}
	}
	sample := cpuSample{at: scan.at, quotas: quotas}
	if n := len(r.samples); n > 0 && scan.at.Sub(r.samples[n-1].at) <= forgetAfter {
		elapsed := scan.at.Sub(r.samples[n-1].at)
		sample.Schedule = r.samples[n-1].Schedule
		for tid, now := range threads {
			ran, waited := max(0, now.Ran-r.threads[tid].Ran), now.Waited-r.threads[tid].Waited
			// The kernel has not counted the wait of a thread that is still in the queue.
			before, was := r.runnable[tid]
			if sleeps, is := next.runnable[tid]; was && is && sleeps == before {
				waited = elapsed
			}
			sample.Ran += ran
			sample.Waited += max(0, min(waited, elapsed-ran))
		}
		kept := r.samples
		for len(kept) > 1 && scan.at.Sub(kept[1].at) >= cpuWindow {
			kept = kept[1:]
		}
		next.samples = slices.Clone(kept)
	}
	next.samples = append(next.samples, sample)
	return next
}

func (r cpuRecord) use() evidence.CPUUse {
	if len(r.samples) < 2 {
		return evidence.CPUUse{}
	}
	first, last := r.samples[0], r.samples[len(r.samples)-1]
	use := evidence.CPUUse{Over: last.at.Sub(first.at), Ran: last.Ran - first.Ran, Waited: last.Waited - first.Waited}
	for file, q := range last.quotas {
		// A process may have joined the cgroup since the first reading, as runc's child does.
		i := slices.IndexFunc(r.samples, func(s cpuSample) bool { return s.quotas[file].Millicores != 0 })
		before := r.samples[max(i, 0)].quotas[file]
		q.File, q.Periods, q.Throttled = safetext.Message(file), q.Periods-before.Periods, q.Throttled-before.Throttled
		if q.Throttled > use.Quota.Throttled || q.Throttled == use.Quota.Throttled && q.Throttled > 0 && q.File > use.Quota.File {
			use.Quota = q
		}
	}
	return use
}

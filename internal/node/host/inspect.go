package host

import (
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// lastsFor is how long a state must be seen to last, where tools also bring it about for an instant: runc freezes a
// cgroup to update it, and strace stops a process at each call.
const lastsFor = 800 * time.Millisecond

// threadScan is what one reading of a process's threads found. It is not changed afterwards.
type threadScan struct {
	at       time.Time
	threads  []thread
	idle     int
	frozenBy string
	// pressure is on the I/O of its cgroup, and is read for the runtime only.
	pressure    float64
	hasPressure bool
	cpu         cpuRecord
}

type thread struct {
	proc.Thread
	// since is when it was first seen in this sleep.
	since time.Time
	// Its file is looked up once, when the sleep is seen for the second time.
	located bool
	file    string
	mount   proc.Mount
	// table is its process's mounts, if its call names no file.
	table proc.Mounts
}

// stillAsleep reports whether a later reading finds the thread in the same sleep. An NFS client wakes at each attempt to
// reach its server, and one that a scanner holds whenever that answers another, without getting on.
func (t thread) stillAsleep(later proc.Thread, after time.Duration) bool {
	retried := later.IO != "" && later.IO == t.IO && later.Call == t.Call && later.Sleeps-t.Sleeps <= uint64(3+after/time.Second)
	return later.Sleeps == t.Sleeps || retried
}

// inspect reads a process's threads, and fills in what they show.
func (ins *inspection) inspect(ctx context.Context, p *process, as evidence.Process) evidence.Process {
	// What a pod does to its own processes must not use up the reads that others need.
	pool, limit := ins.threadPool, maxDaemonThreads
	if as.Role == evidence.InContainer {
		pool, limit = ins.containedPool, maxThreads
	}
	if p.seen.at.Before(ins.began) {
		view, pid, before, cgroups := ins.view, p.PID, p.seen, ins.hierarchies
		isRuntime, explaining := p == ins.runtime, len(ins.isSubject) > 0
		if now, ok := ins.threadScans.Do(ctx, pool, p.key(), func() threadScan {
			now, in := readThreads(view, pid, limit, before), view.Cgroups(pid)
			if now.frozenBy = cgroups.FrozenBy(in); isRuntime {
				now.pressure, now.hasPressure = cgroups.IOPressure(in)
			}
			if explaining && now.mayWantCPU(before) {
				now.cpu = before.cpu.add(now, view.Schedules(pid, limit), cgroups.Quotas(in))
			}
			return now
		}); ok {
			p.note(now)
		}
	}

	seen := p.seen
	as.PID, as.Name, as.Started, as.Idle = p.PID, ins.name(ctx, p), ins.boot.Add(p.Start), seen.idle
	as.Key = p.key().party()
	as.Stopped = p.State == 'T' || lasted(p.stopped, seen.at) >= lastsFor
	as.Dying, as.CPU = lasted(p.dying, seen.at), seen.cpu.use()
	as.MajorFaults = p.MajorFaults
	if lasted(p.frozen, seen.at) >= lastsFor {
		as.FrozenBy = safetext.Message(seen.frozenBy)
	}
	as.Threads = make([]evidence.Thread, len(seen.threads))
	for i, t := range seen.threads {
		as.Threads[i] = ins.describe(ctx, t, seen.at, as.Role)
		if as.Role == evidence.AsMounter && p.id != nil && p.id.server != "" {
			as.Threads[i].Mount = evidence.Mount{Server: p.id.server, Remote: true}
		}
	}
	if len(seen.threads) > 0 {
		as.Sigterm, as.NamespaceInit = sigtermDisposition(seen.threads), seen.threads[0].InnerPID == 1
	}
	return as
}

func (ins *inspection) describe(ctx context.Context, t thread, at time.Time, role evidence.Role) evidence.Thread {
	m := t.mount
	// A call such as sync names no file. A container has few mounts, so one on a suspended device is what it waits for.
	if i := slices.IndexFunc(t.table, func(m proc.Mount) bool { return ins.suspendedDevices(ctx)[m.Device] != "" }); i >= 0 && role == evidence.InContainer {
		m = t.table[i]
	}
	out := evidence.Thread{
		TID: t.TID, State: t.State, Wchan: t.Wchan, Stack: t.Stack, Asleep: lasted(t.since, at),
		Mount: evidence.Mount{Point: safetext.Message(m.Point), Type: safetext.Name(m.Type), Device: m.Device, Remote: m.Remote(), Server: m.Server},
	}
	if t.located {
		out.Mount.Suspended = safetext.Name(ins.suspendedDevices(ctx)[m.Device])
	}
	if role != evidence.InContainer {
		out.File = safetext.Message(t.file)
	} else if m.Point != "" {
		out.Mount.Inside, out.Mount.Point = out.Mount.Point, ""
		mounts := ins.mounts(ctx)
		if i := slices.IndexFunc(mounts, func(o proc.Mount) bool { return o.Device == m.Device }); i >= 0 {
			out.Mount.Point = safetext.Message(mounts[i].Point)
		}
	}
	return out
}

func readThreads(view *proc.View, pid, limit int, before threadScan) threadScan {
	now := threadScan{at: time.Now()}
	earlier := make(map[int]thread, len(before.threads))
	for _, t := range before.threads {
		earlier[t.TID] = t
	}

	var threads []proc.Thread
	threads, now.idle = view.Threads(pid, limit)
	for _, read := range threads {
		t, known := earlier[read.TID]
		switch {
		case read.State == 'R':
			t = thread{}
		case !known || t.since.IsZero() || !t.stillAsleep(read, now.at.Sub(before.at)):
			t = thread{since: time.Now()}
		case !t.located && (read.State == 'D' || t.in(onFile...) || t.in(onLock...)):
			t.located = true
			if t.file = view.File(pid, read.Call); t.file != "" {
				t.mount = view.Resolve(pid, view.Mounts(pid), t.file)
			} else {
				t.table = view.Mounts(pid)
			}
		}
		t.Thread = read
		now.threads = append(now.threads, t)
	}
	return now
}

// note takes in a new threadScan, and keeps the time since which each state has been seen without a break.
func (p *process) note(now threadScan) {
	keep := func(since *time.Time, holds bool) {
		if !holds {
			*since = time.Time{}
		} else if since.IsZero() {
			*since = now.at
		}
	}
	p.seen = now
	keep(&p.stopped, len(now.threads) > 0 && now.threads[0].State == 't' && lasted(now.threads[0].since, now.at) > 0)
	keep(&p.frozen, now.frozenBy != "")
	keep(&p.dying, p.Exiting && p.State != 'Z' ||
		slices.ContainsFunc(now.threads, func(t thread) bool { return t.Pending.Has(unix.SIGKILL) }))
}

func lasted(since, until time.Time) time.Duration {
	if since.IsZero() {
		return 0
	}
	return max(0, until.Sub(since))
}

func (t thread) in(prefixes ...string) bool {
	return evidence.Thread{Wchan: t.Wchan, Stack: t.Stack}.In(prefixes...)
}

// sigtermDisposition reads the signal masks. While a thread waits in sigtimedwait, as in an init such as tini, they do
// not show the signal as blocked.
func sigtermDisposition(threads []thread) evidence.Disposition {
	waits := func(t thread) bool { return t.in("do_sigtimedwait", "sigtimedwait") }
	switch first := threads[0]; {
	case first.State == 'Z':
		return 0
	case first.Pending.Has(unix.SIGTERM):
		return evidence.SignalPending
	case first.Caught.Has(unix.SIGTERM):
		return evidence.SignalCaught
	case first.Blocked.Has(unix.SIGTERM) || slices.ContainsFunc(threads, waits):
		return evidence.SignalBlocked
	case first.Ignored.Has(unix.SIGTERM):
		return evidence.SignalIgnored
	default:
		return evidence.SignalDefault
	}
}

func (ins *inspection) name(ctx context.Context, p *process) string {
	if id := ins.identify(ctx, p); id != nil {
		return id.name
	}
	return containedName(p.Comm, "")
}

// mounts is the node's mount table, as the runtime has it.
func (ins *inspection) mounts(ctx context.Context) proc.Mounts {
	if ins.runtime == nil {
		return ins.mountsOf(ctx, os.Getpid())
	}
	return ins.mountsOf(ctx, ins.runtime.PID)
}

func (ins *inspection) mountsOf(ctx context.Context, pid int) proc.Mounts {
	mounts, _ := ins.mountTables.Do(ctx, ins.pool, pid, func() proc.Mounts { return ins.view.Mounts(pid) })
	return mounts
}

// descriptors is what a process has open, read at most once in an inspection.
func (ins *inspection) descriptors(ctx context.Context, p *process, limit int) map[int]string {
	fds, ok := ins.open[p]
	if !ok {
		pid := p.PID
		fds, _ = ins.descriptorTables.Do(ctx, ins.pool, p.key(), func() map[int]string { return ins.view.Descriptors(pid, limit) })
		ins.open[p] = fds
	}
	return fds
}

// suspendedDevices is read at most once in an inspection, and only if a thread is blocked.
func (ins *inspection) suspendedDevices(ctx context.Context) map[string]string {
	if ins.suspended == nil {
		ins.suspended, _ = ins.deviceTables.Do(ctx, ins.pool, "", func() map[string]string { return proc.Suspended(ins.view.SysPath("")) })
	}
	return ins.suspended
}

// targets is descriptors without their numbers.
func (ins *inspection) targets(ctx context.Context, p *process, limit int) []string {
	return slices.Collect(maps.Values(ins.descriptors(ctx, p, limit)))
}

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

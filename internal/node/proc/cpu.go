package proc

import (
	"fmt"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// Schedule is how long a thread has run, and how long it has waited to. A wait is counted only once it is over.
type Schedule struct {
	Ran, Waited time.Duration
}

// Schedules reads up to limit threads of a process, by their IDs. It is empty on a kernel that keeps no such figures.
func (fs FS) Schedules(pid, limit int) map[int]Schedule {
	tids, all := numbered(fs.Path(pid, "task")), map[int]Schedule{}
	for _, tid := range tids[:min(len(tids), limit)] {
		var s Schedule
		if _, err := fmt.Sscan(read(fs.Path(pid, "task/"+strconv.Itoa(tid)+"/schedstat")), &s.Ran, &s.Waited); err == nil && s != (Schedule{}) {
			all[tid] = s
		}
	}
	return all
}

// Quotas returns the limits on the members of c, by the file that sets each.
func (h Hierarchies) Quotas(c Cgroups) map[string]evidence.Quota {
	m, cgroup, file := h.unified, c.Unified, "cpu.max"
	if h.cpu.Point != "" {
		m, cgroup, file = h.cpu, c.CPU, "cpu.cfs_quota_us"
	}
	quotas := map[string]evidence.Quota{}
	for dir := cgroupDir(m, cgroup); Within(dir, m.Point) && dir != "/"; dir = path.Dir(dir) {
		// No limit is "max" or -1. Only cpu.max has the period too.
		var quota, period int64
		if _, _ = fmt.Sscan(read(path.Join(dir, file)), &quota, &period); quota <= 0 {
			continue
		}
		if period == 0 {
			period, _ = Number(dir, "cpu.cfs_period_us")
		}
		if stat := counters(dir, "cpu.stat"); period > 0 {
			quotas[path.Join(dir, file)] = evidence.Quota{Millicores: 1000 * quota / period, Periods: stat["nr_periods"], Throttled: stat["nr_throttled"]}
		}
	}
	return quotas
}

// Number reads the first of a directory's files that holds one number.
func Number(dir string, files ...string) (int64, bool) {
	for _, file := range files {
		if n, err := strconv.ParseInt(Text(path.Join(dir, file)), 10, 64); err == nil {
			return n, true
		}
	}
	return 0, false
}

// counters reads a cgroup's file that has a name and a number on each line.
func counters(dir, file string) map[string]int64 {
	all := map[string]int64{}
	for line := range strings.Lines(read(path.Join(dir, file))) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		all[name], _ = strconv.ParseInt(value, 10, 64)
	}
	return all
}

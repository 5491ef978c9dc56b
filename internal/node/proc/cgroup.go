package proc

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
)

// Cgroups is a process's place in the hierarchies that can freeze or limit it. Any path may be empty.
type Cgroups struct {
	Freezer, CPU, PIDs, Unified string
}

// Cgroups reads a process's cgroups.
func (fs FS) Cgroups(pid int) Cgroups {
	paths := map[string]string{} // by controller, of which the unified hierarchy names none
	for line := range strings.Lines(read(fs.Path(pid, "cgroup"))) {
		if fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); len(fields) == 3 {
			for controller := range strings.SplitSeq(fields[1], ",") {
				paths[controller] = fields[2]
			}
		}
	}
	return Cgroups{Freezer: paths["freezer"], CPU: paths["cpu"], PIDs: paths["pids"], Unified: paths[""]}
}

var containerInCgroup = lazy.Regexp(`(conmon-|kata_)?([0-9a-f]{64})`)

// ContainerIDs returns the IDs in the cgroups' names, outermost first. There are several when the node is itself a
// container. The cgroups that conmon and Kata's shim name after a container are not that container's.
func (c Cgroups) ContainerIDs() []string {
	var ids []string
	for _, m := range containerInCgroup().FindAllStringSubmatch(c.Freezer+" "+c.Unified, -1) {
		if m[1] == "" && !slices.Contains(ids, m[2]) {
			ids = append(ids, m[2])
		}
	}
	return ids
}

// Unit returns the systemd service or scope that the cgroup is in, if any.
func (c Cgroups) Unit() string {
	for name := range strings.SplitSeq(c.Unified, "/") {
		if strings.HasSuffix(name, ".service") || strings.HasSuffix(name, ".scope") {
			return name
		}
	}
	return ""
}

// Hierarchies is where the cgroup filesystems are mounted for the calling process.
type Hierarchies struct {
	freezer, cpu, memory, pids, unified Mount
}

// Hierarchies picks the cgroup filesystems from the calling process's mount table.
func (ms Mounts) Hierarchies() Hierarchies {
	var h Hierarchies
	v1 := map[string]*Mount{"freezer": &h.freezer, "cpu": &h.cpu, "memory": &h.memory, "pids": &h.pids}
	for _, m := range ms {
		// A later mount counts only if it covers the earlier one.
		for controller := range strings.SplitSeq(m.Controllers, ",") {
			if known := v1[controller]; known != nil && (known.Point == "" || known.Point == m.Point) {
				*known = m
			}
		}
		if m.Type == "cgroup2" && (h.unified.Point == "" || Within(h.unified.Point, m.Point)) {
			h.unified = m
		}
	}
	return h
}

// FrozenBy returns the control file of the outermost cgroup that keeps the members of c frozen, if one does.
func (h Hierarchies) FrozenBy(c Cgroups) string {
	return cmp.Or(outermostSet(h.freezer, c.Freezer, "freezer.self_freezing", "freezer.state"), outermostSet(h.unified, c.Unified, "cgroup.freeze", "cgroup.freeze"))
}

// IOPressure is FS.IOPressure for the members of one cgroup.
func (h Hierarchies) IOPressure(c Cgroups) (some float64, ok bool) {
	dir := cgroupDir(h.unified, c.Unified)
	if dir == "" {
		return 0, false
	}
	some, _, ok = parsePressure(read(path.Join(dir, "io.pressure")))
	return some, ok
}

func outermostSet(m Mount, cgroup, flag, control string) (found string) {
	for dir := cgroupDir(m, cgroup); Within(dir, m.Point) && dir != "/"; dir = path.Dir(dir) {
		if Text(path.Join(dir, flag)) == "1" {
			found = path.Join(dir, control)
		}
	}
	return found
}

// cgroupDir is empty for a cgroup that the mount does not reach, which the kernel writes with "..".
func cgroupDir(m Mount, cgroup string) string {
	if m.Point == "" || !Within(cgroup, m.Root) || slices.Contains(strings.Split(cgroup[len(m.Root):], "/"), "..") {
		return ""
	}
	return path.Join(m.Point, cgroup[len(m.Root):])
}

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

// MemoryRoot is the top directory of the hierarchy that limits memory; empty if there is none.
func (h Hierarchies) MemoryRoot() string { return cmp.Or(h.memory.Point, h.unified.Point) }

// PIDsRoot is MemoryRoot for the number of tasks.
func (h Hierarchies) PIDsRoot() string { return cmp.Or(h.pids.Point, h.unified.Point) }

// PIDsDir is the directory below PIDsRoot that has the members of c; empty if there is none.
func (h Hierarchies) PIDsDir(c Cgroups) string {
	return cmp.Or(cgroupDir(h.pids, c.PIDs), cgroupDir(h.unified, c.Unified))
}

// MemoryLimit reads a cgroup of either version; nil if there is none, or it has no such controller.
func MemoryLimit(dir string) *evidence.Limit {
	l := readLimit(dir, []string{"memory.current", "memory.usage_in_bytes"}, []string{"memory.max", "memory.limit_in_bytes"})
	if l == nil {
		return nil
	}
	l.Peak, _ = Number(dir, "memory.peak", "memory.max_usage_in_bytes")
	if events := counters(dir, "memory.events"); len(events) > 0 {
		l.Counted, l.Refusals, l.Kills = true, events["oom"], events["oom_kill"]
		return l
	}
	for _, child := range Subdirs(dir) {
		usage, _ := Number(child, "memory.usage_in_bytes")
		l.Held += usage
	}
	return l
}

// PIDLimit is MemoryLimit for the number of tasks.
func PIDLimit(dir string) *evidence.Limit {
	l := readLimit(dir, []string{"pids.current"}, []string{"pids.max"})
	if l == nil {
		return nil
	}
	l.Peak, _ = Number(dir, "pids.peak")
	// Without this file, a refused fork is counted only in the cgroup of the task that tried it.
	if l.Counted = len(counters(dir, "pids.events.local")) > 0; l.Counted {
		l.Refusals = counters(dir, "pids.events")["max"]
	}
	return l
}

func readLimit(dir string, current, limit []string) *evidence.Limit {
	used, ok := Number(dir, current...)
	if dir == "" || !ok {
		return nil
	}
	l := &evidence.Limit{Dir: dir, Current: used}
	// For no limit the kernel writes "max", or the largest multiple of a page.
	if l.Max, ok = Number(dir, limit...); !ok || l.Max > evidence.Unlimited/2 {
		l.Max = evidence.Unlimited
	}
	return l
}

// Subdirs lists the directories in one. Those of a cgroup are the cgroups directly below it.
func Subdirs(dir string) (dirs []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, path.Join(dir, entry.Name()))
		}
	}
	return dirs
}

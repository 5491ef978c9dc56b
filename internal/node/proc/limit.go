package proc

import (
	"cmp"
	"os"
	"path"

	"github.com/crilens/crilens/internal/pod/evidence"
)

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

package proc

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"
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

var containerInCgroup = regexp.MustCompile(`(conmon-|kata_)?([0-9a-f]{64})`)

// ContainerIDs returns the IDs in the cgroups' names, outermost first. There are several when the node is itself a
// container. The cgroups that conmon and Kata's shim name after a container are not that container's.
func (c Cgroups) ContainerIDs() []string {
	var ids []string
	for _, m := range containerInCgroup.FindAllStringSubmatch(c.Freezer+" "+c.Unified, -1) {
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

package machine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	cgroupMounts = "/sys/fs/cgroup"
	// initCgroup is where PID 1 goes on cgroup v2, which allows no process in a cgroup that hands out controllers.
	// systemd picks the same name.
	initCgroup = "init.scope"
)

// hierarchy is a mounted cgroup tree.
type hierarchy struct {
	mount, fsType string
	// controllers is as in /proc/self/cgroup: "cpu,cpuacct", "name=systemd", or empty on v2.
	controllers string
	// own is the calling process's cgroup, as a path under mount.
	own string
}

func hierarchies() ([]hierarchy, error) {
	mountinfo, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return nil, err
	}
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var all []hierarchy
	for mount := range strings.Lines(string(mountinfo)) {
		fields := strings.Fields(mount)
		root, point, fsType, options := fields[3], fields[4], fields[len(fields)-3], strings.Split(fields[len(fields)-1], ",")
		if !strings.HasPrefix(point, cgroupMounts) {
			continue
		}
		for line := range strings.Lines(string(membership)) {
			parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
			first, _, _ := strings.Cut(parts[1], ",")
			if fsType == "cgroup2" && first == "" || fsType == "cgroup" && slices.Contains(options, first) {
				all = append(all, hierarchy{point, fsType, parts[1], filepath.Join(point, strings.TrimPrefix(parts[2], root))})
			}
		}
	}
	if len(all) == 0 {
		return nil, errors.New("no cgroup tree is mounted under " + cgroupMounts)
	}
	return all, nil
}

// makeCgroups gives the machine a cgroup in each tree, and lists them in its folder first, so that none is forgotten.
func makeCgroups(dir string) error {
	trees, err := hierarchies()
	if err != nil {
		return err
	}
	var paths []string
	for _, tree := range trees {
		parent := tree.own
		if tree.mount == cgroupMounts {
			// With v2 alone, the caller's cgroup has processes and so cannot hand controllers down.
			parent = tree.mount
			delegateControllers(parent)
		}
		paths = append(paths, filepath.Join(parent, filepath.Base(dir)))
	}
	if err := os.WriteFile(filepath.Join(dir, "cgroups"), []byte(strings.Join(paths, "\n")+"\n"), 0o600); err != nil {
		return err
	}
	for i, path := range paths {
		if err := os.Mkdir(path, 0o755); err != nil {
			return err
		}
		if !strings.Contains(trees[i].controllers, "cpuset") {
			continue
		}
		for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
			value, err := os.ReadFile(filepath.Join(filepath.Dir(path), name))
			if err != nil {
				return err
			}
			if err := setCgroup(path, name, string(value)); err != nil {
				return err
			}
		}
	}
	return nil
}

// delegateControllers hands a v2 cgroup's controllers to its children. The kubelet names any that it then misses.
func delegateControllers(cgroup string) {
	available, _ := os.ReadFile(filepath.Join(cgroup, "cgroup.controllers"))
	for controller := range strings.FieldsSeq(string(available)) {
		_ = setCgroup(cgroup, "cgroup.subtree_control", "+"+controller)
	}
}

func setCgroup(cgroup, file, value string) error {
	f, err := os.OpenFile(filepath.Join(cgroup, file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

// Cgroups returns the host's paths of the machine's cgroups.
func (m *Machine) Cgroups() []string { return listedCgroups(m.Dir) }

// Favour gives the machine that many times the usual share of processors that are in demand.
func (m *Machine) Favour(times int) error {
	for _, cgroup := range m.Cgroups() {
		for file, usual := range map[string]int{"cpu.shares": 1024, "cpu.weight": 100} {
			if err := setCgroup(cgroup, file, strconv.Itoa(times*usual)); !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return errors.New("the machine has no cgroup with the cpu controller")
}

// ProcessorTime is what the machine's processes have used so far, or zero if no cgroup counts it.
func (m *Machine) ProcessorTime() (used time.Duration) {
	for _, cgroup := range m.Cgroups() {
		v1, _ := os.ReadFile(filepath.Join(cgroup, "cpuacct.usage"))
		if _, err := fmt.Sscan(string(v1), &used); err == nil {
			return used
		}
		v2, _ := os.ReadFile(filepath.Join(cgroup, "cpu.stat"))
		var microseconds int64
		if _, err := fmt.Sscanf(string(v2), "usage_usec %d", &microseconds); err == nil {
			return time.Duration(microseconds) * time.Microsecond
		}
	}
	return 0
}

func listedCgroups(dir string) []string {
	list, _ := os.ReadFile(filepath.Join(dir, "cgroups"))
	// A list cut short could name a parent, which is somebody else's.
	return slices.DeleteFunc(strings.Split(string(list), "\n"), func(path string) bool {
		return filepath.Base(path) != filepath.Base(dir)
	})
}

func joinCgroups(dir string) error {
	for _, cgroup := range listedCgroups(dir) {
		if setCgroup(filepath.Join(cgroup, initCgroup), "cgroup.procs", "0") == nil {
			continue
		}
		if err := setCgroup(cgroup, "cgroup.procs", "0"); err != nil {
			return err
		}
	}
	return nil
}

// subtrees lists the machine's cgroups and all below them, parents first.
func subtrees(dir string) []string {
	var all []string
	for _, top := range listedCgroups(dir) {
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				all = append(all, path)
			}
			return nil
		})
	}
	return all
}

// thawCgroups lets frozen tasks die: under cgroup v1 they do not act on SIGKILL.
func thawCgroups(dir string) {
	for _, cgroup := range subtrees(dir) {
		_ = setCgroup(cgroup, "freezer.state", "THAWED")
	}
}

// removeCgroups waits for the dying processes to leave.
func removeCgroups(dir string) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		thawCgroups(dir)
		var failure error
		for _, cgroup := range slices.Backward(subtrees(dir)) {
			if err := os.Remove(cgroup); err != nil && failure == nil {
				failure = err
			}
		}
		if failure == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("a process of the machine does not end: %w", failure)
		}
	}
}

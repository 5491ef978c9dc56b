package resources

import (
	"maps"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// reservedPIDs are never given out again once the kernel's counter has wrapped.
const reservedPIDs = 300

var threadsInLoad = regexp.MustCompile(`/(\d+) `)

// pids measures the kernel's limits, and those of the cgroups of the runtime and of all pods. A thread takes a PID too.
func pids(view *proc.View, runtime int, pods map[string]*evidence.RuntimePod) (found []evidence.Resource) {
	h := view.Hierarchies()
	current := func(dir string) int64 { return number(proc.Text(dir + "/pids.current")) }
	var top evidence.Consumer
	if kubepods := findAllPods(h.PIDsRoot()); kubepods != "" {
		dirs := podDirs(kubepods)
		for _, uid := range slices.Sorted(maps.Keys(dirs)) {
			if pod, used := pods[uid], current(dirs[uid]); pod != nil && used > top.Used {
				top = evidence.Consumer{Pod: pod.Pod, Used: used}
			}
		}
		found = limited(evidence.PIDs, evidence.OfPods, kubepods+"/pids.max", current(kubepods), top)
	}
	for dir := h.PIDsDir(view.Cgroups(runtime)); proc.Within(dir, h.PIDsRoot()) && dir != "/"; dir = filepath.Dir(dir) {
		found = append(found, limited(evidence.PIDs, evidence.OfRuntime, dir+"/pids.max", current(dir), evidence.Consumer{})...)
	}
	if m := threadsInLoad.FindStringSubmatch(proc.Text(view.NodePath("loadavg"))); m != nil {
		found = slices.Concat(found,
			limited(evidence.PIDs, evidence.OfNode, view.NodePath("sys/kernel/threads-max"), number(m[1]), top),
			limited(evidence.PIDs, evidence.OfNode, view.NodePath("sys/kernel/pid_max"), number(m[1])+reservedPIDs, top))
	}
	return found
}

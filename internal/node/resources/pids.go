package resources

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// reservedPIDs are never given out again once the kernel's counter has wrapped.
const reservedPIDs = 300

var (
	threadsInLoad = regexp.MustCompile(`/(\d+) `)
	// Under cgroup v1 the line of the controller comes before that of the unified hierarchy.
	pidsCgroup  = regexp.MustCompile(`(?m)^(?:\d+:pids|0:):(/.*)$`)
	podInCgroup = regexp.MustCompile(`pod([0-9a-f_-]{32,36})(?:\.slice)?$`)
)

// pids measures the kernel's limits, and those of the cgroups of the runtime and of all pods. A thread takes a PID too.
func pids(procRoot, cgroupRoot string, runtime int, pods map[string]*evidence.RuntimePod) (found []evidence.Resource) {
	if _, err := os.Stat(cgroupRoot + "/pids"); err == nil {
		cgroupRoot += "/pids"
	}
	current := func(dir string) int64 { return number(text(dir + "/pids.current")) }
	var top evidence.Consumer
	for _, kubepods := range glob(cgroupRoot, "kubepods*", "kubelet*/*kubepods*") {
		for _, dir := range glob(kubepods, "*pod*", "*b[eu]*/*pod*") { // besteffort and burstable
			m := podInCgroup.FindStringSubmatch(dir)
			if m == nil {
				continue
			}
			if pod, used := pods[strings.ReplaceAll(m[1], "_", "-")], current(dir); pod != nil && used > top.Used {
				top = evidence.Consumer{Pod: pod.Pod, Used: used}
			}
		}
		found = append(found, limited(evidence.PIDs, evidence.OfPods, kubepods+"/pids.max", current(kubepods), top)...)
	}
	if m := pidsCgroup.FindStringSubmatch(text(fmt.Sprintf("%s/%d/cgroup", procRoot, runtime))); m != nil {
		for dir := filepath.Join(cgroupRoot, m[1]); proc.Within(dir, cgroupRoot); dir = filepath.Dir(dir) {
			found = append(found, limited(evidence.PIDs, evidence.OfRuntime, dir+"/pids.max", current(dir), evidence.Consumer{})...)
		}
	}
	if m := threadsInLoad.FindStringSubmatch(text(procRoot + "/loadavg")); m != nil {
		found = slices.Concat(found,
			limited(evidence.PIDs, evidence.OfNode, procRoot+"/sys/kernel/threads-max", number(m[1]), top),
			limited(evidence.PIDs, evidence.OfNode, procRoot+"/sys/kernel/pid_max", number(m[1])+reservedPIDs, top))
	}
	return found
}

func glob(dir string, patterns ...string) (all []string) {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(dir, pattern))
		all = append(all, matches...)
	}
	return all
}

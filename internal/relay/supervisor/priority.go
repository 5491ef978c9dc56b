package supervisor

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// relayNice shortens the relay's wait in the run queue. It needs little CPU, but is scheduled twice for each call, and the
// kubelet makes many calls one after the other: on a busy node those waits would add up.
const relayNice = -10

// renice moves this process from one nice value to another, if it may. Any other value was the operator's choice.
func renice(from, to int) {
	// Nice is per thread, and a new thread inherits its creator's. So repeat until a pass changes no thread.
	for changed := true; changed; {
		changed = false
		threads, _ := os.ReadDir("/proc/self/task")
		for _, thread := range threads {
			tid, _ := strconv.Atoi(thread.Name())
			// The system call answers 20 minus the value.
			if priority, err := unix.Getpriority(unix.PRIO_PROCESS, tid); err == nil && 20-priority == from {
				changed = unix.Setpriority(unix.PRIO_PROCESS, tid, to) == nil || changed
			}
		}
	}
}

// dropOOMProtection leaves the observer to the OOM killer like any other daemon: it can be replaced at no cost.
func dropOOMProtection() {
	const path = "/proc/self/oom_score_adj"
	if adj, _ := os.ReadFile(path); strings.HasPrefix(string(adj), "-") {
		_ = os.WriteFile(path, []byte("0"), 0)
	}
}

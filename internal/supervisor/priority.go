package supervisor

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// relayNice puts the relay ahead in the queue for a processor. It needs little of one, but twice for each call, and the
// kubelet makes many calls one after the other: on a busy node those waits would add up.
const relayNice = -10

// renice moves this process from one nice value to another, if it may. Any other value was the operator's choice.
func renice(from, to int) {
	// The value belongs to each thread, and a new one takes its maker's. So a pass that changes none is the last.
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

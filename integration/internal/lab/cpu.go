package lab

import (
	"fmt"
	"os"
)

// cpuTimes is what all processors have spent since the boot, in ticks. Time given to niced processes counts as free.
type cpuTimes struct{ free, busy uint64 }

// readCPUTimes returns zero if /proc/stat cannot be read, and the machine then seems to have nothing free.
func readCPUTimes() cpuTimes {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, iowait, irq, softirq, steal uint64
	if _, err := fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal); err != nil {
		return cpuTimes{}
	}
	return cpuTimes{free: nice + idle + iowait, busy: user + system + irq + softirq + steal}
}

// freeSince is the share of the processors' time that has been free.
func (now cpuTimes) freeSince(before cpuTimes) float64 {
	free, busy := float64(now.free)-float64(before.free), float64(now.busy)-float64(before.busy)
	return free / max(free+busy, 1)
}

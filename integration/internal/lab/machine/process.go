package machine

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Process is a process of the machine.
type Process struct {
	PID, Parent int
	// State is the letter from /proc/PID/stat.
	State string
	Argv  []string
}

// Process looks up a process. One that has ended is not found, even before it is reaped.
func (m *Machine) Process(pid int) (Process, bool) {
	stat, err := os.ReadFile(m.Path(fmt.Sprintf("/proc/%d/stat", pid)))
	if err != nil {
		return Process{}, false
	}
	p := Process{PID: pid}
	afterName := string(stat[strings.LastIndexByte(string(stat), ')')+1:])
	if _, err := fmt.Sscan(afterName, &p.State, &p.Parent); err != nil {
		return Process{}, false
	}
	if p.State == "Z" {
		// The first thread turns zombie while the others may still hold the process's sockets.
		if threads, _ := os.ReadDir(m.Path(fmt.Sprintf("/proc/%d/task", pid))); len(threads) <= 1 {
			return Process{}, false
		}
	}
	cmdline, _ := os.ReadFile(m.Path(fmt.Sprintf("/proc/%d/cmdline", pid)))
	p.Argv = strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00")
	return p, true
}

// Processes lists the machine's processes.
func (m *Machine) Processes() []Process {
	entries, _ := os.ReadDir(m.Path("/proc"))
	var all []Process
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, ok := m.Process(pid); ok {
				all = append(all, p)
			}
		}
	}
	return all
}

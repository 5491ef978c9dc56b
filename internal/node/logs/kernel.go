package logs

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/waitfor"
)

var (
	kernelLine = regexp.MustCompile(`(?m)^<\d+>\[ *(\d+\.\d+)\](?:\[.*?\])? (.+)$`)
	// kernelName matches what may tie a line to a pod: a long path, an address, a hung task's PID, and an ID in a cgroup's name.
	kernelName = regexp.MustCompile(`(?:/[\w.~@+-]+){4,}|\d+(?:\.\d+){3}|:\d+ blocked`)
)

// readKernel returns the end of the kernel's log, which is in memory. Unlike /dev/kmsg, this call also works from a pod.
func readKernel() (lines []line) {
	buffer := make([]byte, 32<<10)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buffer)
	var up unix.Timespec
	if err != nil || unix.ClockGettime(unix.CLOCK_MONOTONIC, &up) != nil {
		return nil
	}
	boot := time.Now().Add(-time.Duration(up.Nano()))
	for _, m := range kernelLine.FindAllStringSubmatch(string(buffer[:n]), -1) {
		since, _ := time.ParseDuration(m[1] + "s") // the pattern has made sure of it
		lines = append(lines, line{Quote: evidence.Quote{Source: evidence.KernelLog, Last: boot.Add(since)}, raw: m[2], message: m[2]})
	}
	return lines
}

// kernelLinesOf takes the lines that have a name which is the pod's: an ID, a path in one of its errors, or the server or
// the PID of a party to its wait. That a line came at the right time is not enough.
func kernelLinesOf(s evidence.Snapshot, said []*line, kernel []line) (lines []*line) {
	if len(kernel) == 0 || s.Pod.UID == "" {
		return nil
	}
	own := map[string]bool{s.Pod.UID: true}
	for _, l := range said {
		for _, name := range kernelName.FindAllString(l.failure, -1) {
			own[name] = strings.HasPrefix(name, "/")
		}
	}
	for _, v := range s.Host.Waits {
		own[fmt.Sprintf(":%d blocked", v.Node.PID)] = true
		own[v.Node.Name] = own[v.Node.Name] || v.Key.Kind == waitfor.Peer
	}
	for _, b := range s.Host.Blocked {
		own[fmt.Sprintf(":%d blocked", b.TID)], own[b.Mount.Server] = true, true
	}
	for _, l := range kernel {
		if s.Node.Now.Sub(l.Last) > evidence.BackOff {
			continue
		}
		names := slices.Concat(kernelName.FindAllString(l.raw, -1), podID.FindAllString(strings.ReplaceAll(l.raw, "_", "-"), -1))
		if slices.ContainsFunc(names, func(name string) bool { return own[name] }) {
			lines = tally(lines, l)
		}
	}
	return lines
}

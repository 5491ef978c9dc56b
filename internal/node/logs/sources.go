package logs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
	"github.com/crilens/crilens/internal/waitfor"
)

const (
	// maxRead bounds one read of a daemon's log. Of a flood, the end is taken.
	maxRead, maxEntries = 1 << 20, 2000
	// journalEvery is the least time between two runs of journalctl, and the longest that one may take.
	journalEvery = 5 * time.Second
)

// A follower reads what a daemon has written since the last read, from wherever its standard error goes.
type follower struct {
	read try.One[batch]
	// taken is when the batch that was last handed out had been read.
	taken time.Time
}

// A batch is the outcome of one read, and where the next goes on: at an offset in a file, or at a time in the journal.
type batch struct {
	text   *string
	err    error
	file   fs.FileInfo
	offset int64
	until  time.Time
}

func (f *follower) start(view *proc.View, pid int) {
	if last, ended := f.read.Latest(); ended.Equal(f.taken) && time.Since(last.until) >= journalEvery {
		f.read.Start(nil, func() batch { return readOutput(view, pid, last) })
	}
}

// take returns the text that has come since it was last called, and why the log cannot be read if it cannot.
func (f *follower) take() (text string, err error) {
	last, ended := f.read.Latest()
	if f.taken = ended; last.text != nil {
		text, *last.text = *last.text, ""
	}
	if ended.IsZero() || f.read.Outstanding() && time.Since(f.read.Began()) > journalEvery {
		return text, errors.New("no read of it has ended in time")
	}
	return text, last.err
}

func readOutput(view *proc.View, pid int, last batch) (next batch) {
	// This leads to the open file, whatever it has been renamed to.
	output := view.Path(pid, "fd/2")
	var text string
	switch info, err := os.Stat(output); {
	case err != nil:
		next.err = errors.New("its process was not found")
	case info.Mode().IsRegular():
		if next.file = info; last.file == nil || !os.SameFile(last.file, info) || info.Size() < last.offset {
			last.offset = 0
		}
		text, next.offset, next.err = readTail(output, last.offset, maxRead)
	case info.Mode().Type() == fs.ModeSocket:
		next.until = time.Now()
		text, next.err = readJournal(pid, slices.MaxFunc([]time.Time{last.until, next.until.Add(-evidence.BackOff)}, time.Time.Compare), next.until)
	default:
		next.err = fmt.Errorf("its output goes to %s, which is neither a file nor the journal", view.Descriptor(pid, 2))
	}
	next.text = &text
	return next
}

// readTail returns the whole lines after an offset, or as many of the last as fit the limit, and the offset after them.
func readTail(name string, from, limit int64) (text string, next int64, err error) {
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", from, err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return "", from, err
	}
	start := max(from, size-limit)
	data, err := io.ReadAll(io.NewSectionReader(file, start, size-start))
	data = data[:bytes.LastIndexByte(data, '\n')+1]
	if next = start + int64(len(data)); start > from {
		_, data, _ = bytes.Cut(data, []byte("\n"))
	}
	return string(data), next, err
}

// readJournal goes by the PID, which the journal takes from the kernel, and not by a name, which any process can have.
func readJournal(pid int, since, until time.Time) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), journalEvery)
	defer cancel()
	at := func(t time.Time) string { return fmt.Sprintf("@%d.%06d", t.Unix(), t.Nanosecond()/1000) }
	cmd := exec.CommandContext(ctx, "journalctl", "--quiet", "--no-pager", "--all", "--output=cat", "--lines="+strconv.Itoa(maxEntries),
		"--since="+at(since), "--until="+at(until), "_PID="+strconv.Itoa(pid))
	cmd.Env = []string{} // or it would report its exit to crilens's own service manager
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return "", err
	}
	data, _ := io.ReadAll(io.LimitReader(out, maxRead)) // Wait has the error
	_ = out.Close()
	if err := cmd.Wait(); err != nil && len(data) < maxRead {
		return "", fmt.Errorf("journalctl: %w", err)
	}
	return string(data), nil
}

var (
	kernelLine = lazy.Regexp(`^<\d+>\[ *(\d+\.\d+)\](?:\[.*?\])? (.+)$`)
	// kernelName matches what may tie a line to a pod: a long path, an address, a hung task's PID, and an ID in a cgroup's name.
	kernelName = lazy.Regexp(`(?:/[\w.~@+-]+){4,}|\d+(?:\.\d+){3}|:\d+ blocked`)
)

// readKernel returns the end of the kernel's log, which is in memory. Unlike /dev/kmsg, this call also works from a pod.
func readKernel() (lines []line) {
	buffer := make([]byte, 32<<10)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buffer)
	var up unix.Timespec
	if err != nil || n == 0 || unix.ClockGettime(unix.CLOCK_MONOTONIC, &up) != nil {
		return nil
	}
	lines = []line{}
	boot := time.Now().Add(-time.Duration(up.Nano()))
	for _, entry := range slices.Backward(strings.Split(string(buffer[:n]), "\n")) {
		if m := kernelLine().FindStringSubmatch(entry); m != nil {
			since, _ := time.ParseDuration(m[1] + "s") // the pattern has made sure of it
			if time.Since(boot.Add(since)) > evidence.BackOff {
				break
			}
			lines = append(lines, ofKernel(m[2], boot.Add(since)))
		}
	}
	slices.Reverse(lines)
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
		for _, name := range kernelName().FindAllString(l.failure, -1) {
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
		if s.Node.Now.Sub(l.Last) <= evidence.BackOff && slices.ContainsFunc(l.names, func(name string) bool { return own[name] }) {
			lines = tally(lines, l)
		}
	}
	return lines
}

// These bound what one inspection reads of containers' logs.
const maxContainers, maxTail = 64, 16 << 10

// A containerLog is the file in which the runtime keeps one container's output.
type containerLog struct{ container, file string }

// containerLogs has, by their IDs, the containers that may be at fault: a step's own, those of the processes that it
// waits for, and those of an agent that is not Ready. The last two runs of each count, as the latest may have only begun.
func containerLogs(view *proc.View, in evidence.Inspection) map[string]containerLog {
	logs := map[string]containerLog{}
	add := func(uid, name string) {
		pod, runs := cmp.Or(in.Node.Runtime.Pods[uid], &evidence.RuntimePod{}), 0
		for _, c := range slices.Backward(pod.Containers) {
			file := path.Join(pod.Pod.Namespace+"_"+pod.Pod.Name+"_"+uid, c.Name, fmt.Sprint(c.Attempt, ".log"))
			if c.Name == name && runs < 2 && len(logs) < maxContainers && filepath.IsLocal(file) {
				runs, logs[c.ID] = runs+1, containerLog{name, view.Path(cmp.Or(in.Node.Kubelet.PID, 1), "root"+evidence.PodLogsDir+"/"+file)}
			}
		}
	}
	waits := slices.Clone(in.Node.Host.Waits)
	for _, s := range in.Steps {
		add(s.Pod.UID, s.Container)
		waits = append(waits, s.Host.Waits...)
	}
	for _, v := range waits {
		if add(v.Node.Owner.UID, v.Node.Owner.Container); v.Key.Kind == waitfor.Pod {
			add(v.Key.ID, evidence.FirstUnready(in.Node.Pods[v.Key.ID].API))
		}
	}
	return logs
}

func readContainers(logs map[string]containerLog) map[string]evidence.Quote {
	quotes := map[string]evidence.Quote{}
	for id, log := range logs {
		// A pod with the directory mounted could leave a link to any file of the node there.
		if info, err := os.Lstat(log.file); err != nil || !info.Mode().IsRegular() {
			continue
		}
		text, _, _ := readTail(log.file, 0, maxTail) // a log that was just removed says nothing
		var lines []string
		var last time.Time
		for entry := range strings.Lines(text) {
			// An entry is the time, the stream, a tag and the text.
			if parts := strings.SplitN(entry, " ", 4); len(parts) == 4 {
				last, _ = time.Parse(time.RFC3339, parts[0])
				lines = append(lines, parts[3])
			}
		}
		if quote, ok := evidence.QuoteOutput(log.container, lines); ok {
			quote.Last = last
			quotes[id] = quote
		}
	}
	return quotes
}

// ofKernel finds a line's names once, for all pods.
func ofKernel(text string, at time.Time) line {
	names := slices.Concat(kernelName().FindAllString(text, -1), podID().FindAllString(strings.ReplaceAll(text, "_", "-"), -1))
	return line{Quote: evidence.Quote{Source: evidence.KernelLog, Last: at}, raw: text, message: text, names: names}
}

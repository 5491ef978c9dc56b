package logs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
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

package events

import (
	"bytes"
	"io"
	"log/slog"
	"time"
)

const (
	backlog    = 2048 // lines
	flushLimit = time.Second
)

// NewLog returns a logger that writes to w in the background. While w is blocked, as a full pipe to the journal is, it keeps
// a bounded backlog, and calls dropped for each line beyond that. flush waits briefly for the backlog and ends the writing.
func NewLog(w io.Writer, dropped func()) (log *slog.Logger, flush func()) {
	q := &lineQueue{lines: make(chan []byte, backlog), dropped: dropped}
	done := make(chan struct{})
	go func() {
		defer close(done)
		for line := range q.lines {
			if line == nil {
				return
			}
			_, _ = w.Write(line) // there is nowhere to report a broken log
		}
	}()
	flush = func() {
		limit := time.After(flushLimit)
		select {
		case q.lines <- nil:
		case <-limit:
			return
		}
		select {
		case <-done:
		case <-limit:
		}
	}
	return slog.New(slog.NewTextHandler(q, nil)), flush
}

type lineQueue struct {
	lines   chan []byte
	dropped func()
}

func (q *lineQueue) Write(line []byte) (int, error) {
	select {
	case q.lines <- bytes.Clone(line):
	default:
		q.dropped()
	}
	return len(line), nil
}

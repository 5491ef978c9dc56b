// Package logs makes loggers that never wait for their output, as a full pipe to the journal would have them do.
package logs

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

// New returns a logger that writes to w in the background. While w is blocked it keeps a bounded backlog, and calls
// dropped, if not nil, for each line beyond that. flush waits briefly for the backlog and ends the writing.
func New(w io.Writer, dropped func()) (log *slog.Logger, flush func()) {
	q := &queue{lines: make(chan []byte, backlog), dropped: dropped}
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

type queue struct {
	lines   chan []byte
	dropped func()
}

func (q *queue) Write(line []byte) (int, error) {
	select {
	case q.lines <- bytes.Clone(line):
	default:
		if q.dropped != nil {
			q.dropped()
		}
	}
	return len(line), nil
}

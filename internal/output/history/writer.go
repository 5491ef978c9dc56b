package history

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxQueued is how many bytes of records wait for a disk that is full or hangs. The oldest go first.
	maxQueued = 2 << 20
	// A write that failed is tried again after firstRetry, and after twice as long each time up to lastRetry.
	firstRetry, lastRetry = time.Second, time.Minute
	// hungAfter is how long a write may take before Err reports it.
	hungAfter = 5 * time.Second
)

// Writer adds records to a history in the background. Nothing of it runs while no record waits.
type Writer struct {
	dir     string
	maxSize int64
	log     *slog.Logger
	dropped func()

	wake, closing, closed chan struct{}

	mu    sync.Mutex
	queue []byte // whole lines
	// writing is when the write that is going on began, and err how the last one ended.
	writing time.Time
	err     error
}

// NewWriter returns a writer that keeps the files in dir within maxSize bytes, and calls dropped for each record that it
// has to give up. It does not touch the disk before the first record.
func NewWriter(dir string, maxSize int64, log *slog.Logger, dropped func()) *Writer {
	w := &Writer{
		dir: dir, maxSize: maxSize, log: log, dropped: dropped,
		wake: make(chan struct{}, 1), closing: make(chan struct{}), closed: make(chan struct{}),
	}
	go w.run()
	return w
}

// Add queues a record. It never waits for the disk.
func (w *Writer) Add(r Record) { w.add(r.encode(int(min(maxRecord, w.maxSize/parts)))) }

func (w *Writer) add(line []byte, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		w.err = err
		w.dropped()
		return
	}
	w.queue = append(w.queue, line...)
	for len(w.queue) > maxQueued {
		_, w.queue, _ = bytes.Cut(w.queue, []byte("\n"))
		w.dropped()
	}
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// Err says why records are not reaching the disk; nil if they are, or none has been added.
func (w *Writer) Err() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if age := time.Since(w.writing); !w.writing.IsZero() && age >= hungAfter {
		return fmt.Errorf("a write to %s has hung for %s", w.dir, safetext.Duration(age))
	}
	return w.err
}

// Close writes what is queued, and waits for that no longer than limit.
func (w *Writer) Close(limit time.Duration) {
	close(w.closing)
	select {
	case <-w.closed:
	case <-time.After(limit):
	}
}

func (w *Writer) run() {
	defer close(w.closed)
	wake, pause := w.wake, firstRetry
	var retry <-chan time.Time
	for {
		select {
		case <-wake:
		case <-retry:
		case <-w.closing:
			_ = w.flush() // Err has it
			return
		}
		err := w.flush()
		switch {
		case err != nil && retry == nil:
			w.log.Warn("the history cannot be written; its latest records wait in memory", "error", err)
		case err == nil && retry != nil:
			w.log.Info("the history is written again")
		}
		if err == nil {
			wake, retry, pause = w.wake, nil, firstRetry
		} else {
			wake, retry, pause = nil, time.After(pause), min(2*pause, lastRetry)
		}
	}
}

// flush writes until the queue is empty or a write fails. Lines of a failed write are tried again, although some may
// have reached the file: to a reader, a record that comes twice is one.
func (w *Writer) flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.queue) > 0 {
		// Add has made each line fit in a part.
		fits := w.queue[:min(int64(len(w.queue)), w.maxSize/parts)]
		batch := fits[:bytes.LastIndexByte(fits, '\n')+1]
		w.queue, w.writing = w.queue[len(batch):], time.Now()
		w.mu.Unlock()
		err := store(w.dir, w.maxSize, batch)
		w.mu.Lock()
		if w.writing, w.err = (time.Time{}), err; err != nil {
			w.queue = slices.Concat(batch, w.queue)
			return err
		}
	}
	w.queue = nil // frees what was written
	return nil
}

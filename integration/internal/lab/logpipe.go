package lab

import (
	"bytes"
	"errors"
	"os"
	"sync"
	"syscall"
	"time"
)

// LogPipe stands between crilens and its log, as the journal's socket does.
type LogPipe struct {
	n    *Node
	pipe *os.File
	// draining is held while a part of the log is copied, and for as long as the pipe is blocked.
	draining sync.Mutex
}

// LogToPipe restarts crilens with its output in a pipe. Log still has all that comes through.
func (n *Node) LogToPipe() *LogPipe {
	n.t.Helper()
	const path = "/run/crilens-log"
	n.Stop(Crilens)
	n.check(syscall.Mkfifo(n.Machine.Path(path), 0o600), "making a pipe")
	pipe, err := os.OpenFile(n.Machine.Path(path), os.O_RDWR, 0)
	n.check(err, "opening the pipe")
	log, err := os.OpenFile(n.Machine.Path(logFile(Crilens)), os.O_WRONLY|os.O_APPEND, 0)
	n.check(err, "opening the log")

	p := &LogPipe{n: n, pipe: pipe}
	var copying sync.WaitGroup
	copying.Go(func() {
		defer log.Close()
		for buffer := make([]byte, 64<<10); ; {
			p.draining.Lock()
			_ = pipe.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
			count, err := pipe.Read(buffer)
			p.draining.Unlock()
			if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
				return
			}
			_, _ = log.Write(bytes.ReplaceAll(buffer[:count], []byte{0}, nil))
		}
	})
	n.t.Cleanup(func() { _ = pipe.Close(); copying.Wait() })

	unit := n.unit(Crilens)
	unit.Log = path
	n.check(n.options.Init.Start(n, unit), "starting crilens")
	n.waitServing(Crilens)
	return p
}

// Block fills the pipe and leaves it unread, so that a write to it waits until unblock is called.
func (p *LogPipe) Block() (unblock func()) {
	p.n.t.Helper()
	p.draining.Lock()
	unblock = p.n.newFault(p.draining.Unlock).Lift
	_ = p.pipe.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
	if _, err := p.pipe.Write(make([]byte, 1<<20)); !errors.Is(err, os.ErrDeadlineExceeded) {
		p.n.t.Fatalf("the pipe did not fill up: %v", err)
	}
	return unblock
}

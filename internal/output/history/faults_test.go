package history

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// writeUntilKilled is the child process. It prints the number of the last record that it knows to be on the disk.
func writeUntilKilled(t *testing.T, dir string, maxSize int64, next int) {
	for limit := next + 100_000; next < limit; {
		var batch []Record
		for range 1 + rand.IntN(40) {
			batch, next = append(batch, record(next)), next+1
		}
		write(t, dir, maxSize, batch...)
		fmt.Println(next - 1)
	}
}

func TestKillsDuringWritesLeaveAWholeHistory(t *testing.T) {
	const maxSize = 256 << 10
	kills := 30
	if os.Getenv("CRILENS_LAB_FULL_SCALE") != "" {
		kills = 200
	}
	if next, err := strconv.Atoi(os.Getenv("WRITE_FROM")); err == nil {
		writeUntilKilled(t, os.Getenv("WRITE_TO"), maxSize, next)
		return
	}
	dir, next, unconfirmed := t.TempDir(), 0, 0
	for kill := range kills {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "WRITE_TO="+dir, fmt.Sprint("WRITE_FROM=", next))
		out, err := child.StdoutPipe()
		must(t, err)
		must(t, child.Start())
		confirmed := -1
		for lines := bufio.NewScanner(out); lines.Scan(); {
			if confirmed < 0 {
				time.AfterFunc(rand.N(5*time.Millisecond), func() { _ = child.Process.Kill() })
			}
			confirmed, err = strconv.Atoi(lines.Text())
			must(t, err)
		}
		if err := child.Wait(); child.ProcessState.Exited() {
			t.Fatalf("the writer was not killed: %v", err)
		}

		h := read(t, dir, Query{})
		size, err := Check(t.Context(), dir)
		if err != nil || size > maxSize || h.Notes != nil || len(h.Steps) == 0 {
			t.Fatalf("after kill %d: %d steps in %d bytes, %q, %v", kill, len(h.Steps), size, h.Notes, err)
		}
		first := int(h.Steps[0].Since.Sub(night) / time.Minute)
		for i, s := range h.Steps {
			if want := record(first + i); s.Ref != want.Ref || s.Cause.Summary != want.Cause.Summary {
				t.Fatalf("after kill %d: %+v is in the place of %s", kill, s, want.Ref)
			}
		}
		if next = first + len(h.Steps); next <= confirmed || first > 0 && size < maxSize/2 {
			t.Fatalf("after kill %d: %d bytes have records %d to %d, but %d was written", kill, size, first, next-1, confirmed)
		} else if next > confirmed+1 {
			unconfirmed++
		}
	}
	t.Logf("%d records; %d of %d kills came between a write and its confirmation", next, unconfirmed, kills)
}

func TestAHangingDiskCostsTheOldestRecordsOnly(t *testing.T) {
	dir := t.TempDir()
	folder, err := os.Open(dir)
	must(t, err)
	must(t, unix.Flock(int(folder.Fd()), unix.LOCK_EX)) // no write gets past this
	var dropped atomic.Int64
	w := NewWriter(dir, 32<<20, slog.New(slog.DiscardHandler), func() { dropped.Add(1) })
	const count = 12_000 // more than twice maxQueued, as a write takes its records off the queue
	for n := range count {
		w.Add(record(n))
	}
	must(t, folder.Close())
	w.Close(time.Hour)
	kept := names(read(t, dir, Query{}))
	if dropped.Load() == 0 || len(kept)+int(dropped.Load()) != count || kept[len(kept)-1] != record(count-1).Ref.Name {
		t.Errorf("of %d records, %d were dropped and %d kept, up to %s", count, dropped.Load(), len(kept), kept[len(kept)-1])
	}
}

func TestAReaderGivesUpOnAHangingDisk(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, currentFile)
	must(t, unix.Mkfifo(path, 0o600))
	pipe, err := os.OpenFile(path, os.O_RDWR, 0) // until it is closed, a read gets neither data nor an end
	must(t, err)
	defer pipe.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, readErr := Read(ctx, dir, Query{})
	_, _, findErr := Find(ctx, dir, "web-0")
	if both := errors.Join(readErr, findErr); strings.Count(fmt.Sprint(both), "did not answer in time") != 2 {
		t.Errorf("got %v", both)
	}
}

// testdata/v1 was written by crilens on a real node. It is never to be edited.
func TestTheFirstFormatIsStillRead(t *testing.T) {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	before := read(t, dir, Query{})
	notes, err := scan(t.Context(), dir, func(line []byte) bool {
		var r struct {
			Version int
			Record
		}
		in := json.NewDecoder(bytes.NewReader(line))
		in.DisallowUnknownFields() // so that no field is renamed
		must(t, in.Decode(&r))
		return true
	})
	if err != nil || notes != nil || len(before.Steps) == 0 {
		t.Fatalf("%d steps, %q, %v", len(before.Steps), notes, err)
	}
	write(t, dir, 1<<20, record(0))
	if got := names(read(t, dir, Query{})); !slices.Equal(got, append([]string{"web-0"}, names(before)...)) {
		t.Errorf("with a new record it has %v", got)
	}
}

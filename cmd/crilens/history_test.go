package main

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/view"
)

// keptHistory was written by crilens on a real node.
const keptHistory = "../../internal/output/history/testdata/v1"

// fillHistory fills dir to the default bound with copies of a real pod's last record, and returns the latest pod's name.
// With one record to a step, a query has the most steps to list that the bound allows.
func fillHistory(b *testing.B, dir string) (pod string) {
	pods, _, err := history.Find(b.Context(), keptHistory, "web")
	if err != nil {
		b.Fatal(err)
	}
	r, maxSize := pods[0].Longest, config.Default().History.MaxSize
	for n, size := 0, int64(0); size < maxSize-maxSize/100; {
		w := history.NewWriter(dir, maxSize, slog.New(slog.DiscardHandler), func() { b.Error("a record was dropped") })
		for range 100 {
			n++
			r.Ref.Name, r.Ref.UID, r.Since = fmt.Sprint("web-", n), fmt.Sprintf("%036d", n), r.Since.Add(time.Minute)
			w.Add(r)
		}
		w.Close(time.Hour)
		if size, err = history.Check(b.Context(), dir); err != nil || w.Err() != nil {
			b.Fatal(err, w.Err())
		}
	}
	return r.Ref.Name
}

// BenchmarkHistoryAgainstJq fails if a query takes longer than jq needs only to parse the same files.
func BenchmarkHistoryAgainstJq(b *testing.B) {
	work := b.TempDir()
	dir := work + "/history"
	pod := fillHistory(b, dir)
	// explain asks the node first. With no crilens to answer, it would watch the node for some seconds.
	stop, err := fixedNode{status: view.Status{Pods: []view.Pod{{}}}}.serve(work + "/admin.sock")
	if err != nil {
		b.Fatal(err)
	}
	defer stop()
	files, _ := filepath.Glob(dir + "/*.jsonl")
	commands := []struct {
		name      string
		argv      []string
		wall, cpu []time.Duration
	}{
		{name: "jq empty", argv: append([]string{"jq", "empty"}, files...)},
		{name: "history", argv: []string{"crilens", "history"}},
		{name: "history -o json", argv: []string{"crilens", "history", "-o", "json"}},
		{name: "explain", argv: []string{"crilens", "explain", pod}},
	}
	for b.Loop() {
		for i := range commands { // in turns, so that they share the machine's ups and downs
			c := &commands[i]
			cmd := exec.CommandContext(b.Context(), c.argv[0], c.argv[1:]...)
			cmd.Env = append(os.Environ(), ownNode(work)...)
			began := time.Now()
			out, err := cmd.CombinedOutput()
			if err != nil || i > 0 && !bytes.Contains(out, []byte(pod)) {
				b.Fatalf("%s: %v: %.1000s", c.name, err, out)
			}
			c.wall, c.cpu = append(c.wall, time.Since(began)), append(c.cpu, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
		}
	}
	median := func(all []time.Duration) time.Duration {
		return slices.Sorted(slices.Values(all))[len(all)/2].Round(time.Millisecond)
	}
	b.Logf("the history ends with pod %s", pod)
	for _, c := range commands {
		if b.Logf("%-16s %s, with %s of CPU", c.name, median(c.wall), median(c.cpu)); median(c.wall) > median(commands[0].wall) {
			b.Errorf("%s takes longer than jq", c.name)
		}
	}
}

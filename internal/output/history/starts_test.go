package history

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/crilens/crilens/internal/output/starts"
	"github.com/crilens/crilens/internal/view"
)

// storeStarts records one a second, up to now.
func storeStarts(t testing.TB, dir string, maxSize int64, n int) {
	for first := 0; first < n; first += 5000 {
		w := NewWriter(StartsDir(dir), maxSize, slog.New(slog.DiscardHandler), func() { t.Error("a start was dropped") })
		for i := first; i < min(first+5000, n); i++ {
			w.AddStart(view.Start{
				UID: fmt.Sprintf("0a1b2c3d-0000-4000-8000-%012d", i), Ready: time.Now().Unix() - int64(n-i), Workload: fmt.Sprintf("team-%d/Deployment/app-%d", i%2, i%500),
				Image: fmt.Sprint("registry.example.com/shop/app:v", i%50), Node: "ip-10-0-14-201.example.com", Millis: [12]int64{0, 310, 1200, 0, int64(i % 9000), 40, 150, 0, 0, 2500, 900},
			})
		}
		w.Close(time.Minute)
	}
}

func TestStartsPushOutNoSlowStep(t *testing.T) {
	const maxSize = 64 << 10
	dir := filepath.Join(t.TempDir(), "history")
	w := NewWriter(dir, maxSize, slog.New(slog.DiscardHandler), func() {})
	w.Add(Record{SlowStep: view.SlowStep{ID: "a", Step: "RunPodSandbox", Since: time.Now()}})
	w.Add(Record{SlowStep: view.SlowStep{ID: "b", Step: "RunPodSandbox", Since: time.Now(), Cut: "reported"}})
	w.Close(time.Minute)
	storeStarts(t, dir, maxSize, 2000)
	if h, err := Read(t.Context(), dir, Query{}); err != nil || len(h.Steps) != 1 || len(h.Cuts) != 1 || len(h.Notes) > 0 {
		t.Errorf("%+v, %v", h, err)
	}
	all, _ := files(StartsDir(dir))
	list, err := ReadStarts(t.Context(), dir, Query{Namespace: "team-1"})
	if n := len(list.Starts); err != nil || sizeOf(all) > maxSize || n < 100 || n > 200 || list.Starts[n-1].Workload != "team-1/Deployment/app-499" {
		t.Errorf("%d starts in %d bytes, %v", n, sizeOf(all), err)
	}
	if err := Remove(t.Context(), dir); err != nil {
		t.Error(err)
	}
	if _, err := os.Stat(dir); err == nil {
		t.Error("the directory is left")
	}
}

// BenchmarkStarts compares two periods of 100,000 starts in all.
func BenchmarkStarts(b *testing.B) {
	dir, q := b.TempDir(), starts.Query{Since: time.Now().Add(-14 * time.Hour), By: "workload", Compare: 14 * time.Hour}
	storeStarts(b, dir, 32<<20, 100_000)
	for b.Loop() {
		list, err := ReadStarts(b.Context(), dir, Query{Since: q.Earliest()})
		if err != nil || len(list.Starts) != 100_000 || len(q.Answer(list).Groups) != 500 {
			b.Fatalf("%d starts, %v", len(list.Starts), err)
		}
	}
}

package agent

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"
)

// start runs a, and returns its readiness probe and the way to stop it.
func start(t *testing.T, a *Agent) (ready func() bool, stop func()) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	a.Log = slog.New(slog.DiscardHandler)
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- a.Run(ctx, l) }()
	t.Cleanup(func() {
		if err := <-done; err != nil {
			t.Errorf("Run = %v", err)
		}
	})
	return func() bool {
		resp, err := http.Get("http://" + l.Addr().String() + "/ready")
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		return resp.StatusCode == http.StatusOK
	}, stop
}

func TestReadyOnlyOnceAppliedAndWhileConnected(t *testing.T) {
	finish := make(chan struct{})
	var bypassed atomic.Bool
	ready, _ := start(t, &Agent{
		Apply: func(context.Context) error { <-finish; return nil },
		Check: func(context.Context) error {
			if bypassed.Load() {
				return errors.New("bypassed")
			}
			return nil
		},
	})
	if ready() {
		t.Error("ready while the old proxy is still the one that serves")
	}
	close(finish)
	for limit := time.Now().Add(time.Minute); !ready(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(limit) {
			t.Fatal("never ready")
		}
	}
	if bypassed.Store(true); ready() {
		t.Error("ready though bypassed")
	}
}

func TestFailedChangeIsNeverReady(t *testing.T) {
	a := &Agent{Apply: func(context.Context) error { return errors.New("no") }, Check: func(context.Context) error { return nil }}
	ready, _ := start(t, a)
	for failed := false; !failed; time.Sleep(10 * time.Millisecond) {
		a.mu.Lock()
		failed = a.notReady == "no (delete this pod to try again)"
		a.mu.Unlock()
		if ready() {
			t.Fatal("ready")
		}
	}
}

func TestStoppingDoesNotInterruptTheChange(t *testing.T) {
	stopped, seen := make(chan struct{}), make(chan error)
	_, stop := start(t, &Agent{Apply: func(ctx context.Context) error { <-stopped; seen <- ctx.Err(); return nil }})
	stop()
	close(stopped)
	if err := <-seen; err != nil {
		t.Errorf("the change saw %v", err)
	}
}

func contents(t *testing.T, dir string) map[string]string {
	t.Helper()
	entries, _ := os.ReadDir(dir)
	found := map[string]string{}
	for _, e := range entries {
		text, err := os.ReadFile(filepath.Join(dir, e.Name()))
		if err != nil {
			t.Fatal(err)
		}
		found[e.Name()] = string(text)
	}
	return found
}

func TestUndoable(t *testing.T) {
	for failure, want := range map[error]map[string]string{
		nil:              {"replaced": banner + "new\n", "added": banner + "new\n", "untouched": "old"},
		errors.New("no"): {"replaced": "old", "untouched": "old"},
	} {
		t.Chdir(t.TempDir())
		paths := []string{"replaced", "untouched", "removed", "added"}
		for _, path := range paths[:3] {
			if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		err := restoreOnFailure(paths, func() error {
			return errors.Join(writeConfig("replaced", []byte("new")), writeConfig("added", []byte("new\n")), os.Remove("removed"), failure)
		})
		if got := contents(t, "."); !errors.Is(err, failure) || !maps.Equal(got, want) {
			t.Errorf("error %v and files %q; want %v and %q", err, got, failure, want)
		}
	}
}

func TestOnlyTheChartsConfigIsRemoved(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "crilens")
	path := filepath.Join(dir, "config.yaml")
	err := errors.Join(writeConfig(path, nil), os.WriteFile(path, []byte("mine"), 0o600), removeConfig(path))
	if err != nil || contents(t, dir)["config.yaml"] != "mine" {
		t.Errorf("somebody's own file: %v, %q", err, contents(t, dir))
	}
	err = errors.Join(writeConfig(path, nil), removeConfig(path), removeConfig(path))
	if _, left := os.Stat(dir); err != nil || left == nil {
		t.Errorf("the chart's file: %v, %q", err, contents(t, dir))
	}
}

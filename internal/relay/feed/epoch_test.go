package feed

import (
	"bufio"
	"encoding/json"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

// startError returns how much too late a new observer places the start of a call. The relay takes `before` to get to
// the request and `after` to send its answer, which it passes through edit.
func startError(t *testing.T, before, after time.Duration, edit func(*state)) time.Duration {
	t.Helper()
	table := NewTable()
	began := table.epoch.Add(table.Begin(lifecycle, nil).call.Start)
	near, far := net.Pipe()
	defer near.Close()
	go func() {
		defer far.Close()
		bufio.NewScanner(far).Scan()
		time.Sleep(before)
		s := table.read(0, nil)
		edit(&s)
		time.Sleep(after)
		_ = json.NewEncoder(far).Encode(s) // the reader reports a failure
	}()
	batch, err := NewReader(7, near).Read(nil)
	if err != nil {
		t.Fatal(err)
	}
	return batch.Changes[0].At.Sub(began)
}

// A synctest bubble does not fake CLOCK_MONOTONIC, so this takes real time.
func TestASlowAnswerDoesNotMoveACallsStart(t *testing.T) {
	const delay = 250 * time.Millisecond
	if off := startError(t, delay, delay, func(*state) {}); off > 0 || off < -delay/2 {
		t.Errorf("the start is off by %s", off)
	}
}

func TestStartOfACallWithoutASharedClock(t *testing.T) {
	for name, clock := range map[string]time.Duration{"no clock": 0, "a clock that is behind": 1, "a clock that is ahead": 1 << 62} {
		for _, tc := range []struct{ before, after, want time.Duration }{
			{0, 100 * time.Millisecond, 0},
			{time.Millisecond, 100 * time.Millisecond, -time.Millisecond},
			{time.Minute, 0, -time.Minute},
		} {
			synctest.Test(t, func(t *testing.T) {
				if off := startError(t, tc.before, tc.after, func(s *state) { s.Monotonic = clock }); off != tc.want {
					t.Errorf("%s, %+v: the start is off by %s", name, tc, off)
				}
			})
		}
	}
}

package lab

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	admitEvery = 100 * time.Millisecond
	// loadWindow is how long the load is watched before a test beyond the fewest is admitted.
	loadWindow = 2 * time.Second
	// spareShare is how much of the processors' time must have been free over that window.
	spareShare = 0.2
)

// seating limits how many tests run at once, on shared nodes and private ones together, so that the machine keeps time
// to spare. On a saturated one a healthy step takes longer than a short budget, and a fault strikes late.
type seating struct {
	// Between fewest and most, a test is admitted only while the processors have time to spare.
	fewest, most int
	// first has the beginnings of the names of the tests that go before the others, in that order.
	first []string

	open    sync.Once
	mu      sync.Mutex
	waiting []waiter
	seated  map[string]time.Time
	ended   []timedTest
	// used is the CPU time of each test's own nodes.
	used map[string]time.Duration
}

type waiter struct {
	name     string
	admitted chan struct{}
}

type timedTest struct {
	name string
	took time.Duration
}

var seats = seating{
	fewest: setting("CRILENS_LAB_TESTS", min(2*runtime.GOMAXPROCS(0), 8)),
	most:   setting("CRILENS_LAB_TESTS", min(5*runtime.GOMAXPROCS(0), 12)),
	seated: map[string]time.Time{},
	used:   map[string]time.Duration{},
}

// takeSeat waits for a seat, unless the test or a parent has one: tests that each wait for a second would deadlock.
func takeSeat(t T) {
	seats.open.Do(func() { go seats.admit() })
	if admitted := seats.ask(t.Name()); admitted != nil {
		<-admitted
		t.Cleanup(func() { seats.leave(t.Name()) })
	}
}

// ask returns nil for a test that needs no seat of its own.
func (s *seating) ask(test string) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := test; name != ""; name = name[:max(0, strings.LastIndex(name, "/"))] {
		if _, has := s.seated[name]; has {
			return nil
		}
	}
	w := waiter{test, make(chan struct{})}
	s.waiting = append(s.waiting, w)
	slices.SortStableFunc(s.waiting, func(a, b waiter) int { return cmp.Compare(s.rank(a.name), s.rank(b.name)) })
	return w.admitted
}

func (s *seating) rank(test string) int {
	if i := slices.IndexFunc(s.first, func(prefix string) bool { return strings.HasPrefix(test, prefix) }); i >= 0 {
		return i
	}
	return len(s.first)
}

// admit seats the waiting tests for as long as the program runs.
func (s *seating) admit() {
	var load []cpuTimes // since the last admission, for at most loadWindow
	const samples = int(loadWindow / admitEvery)
	for range time.Tick(admitEvery) {
		load = append(load[max(0, len(load)-samples):], readCPUTimes())
		limit := s.fewest
		if len(load) > samples && load[samples].freeSince(load[0]) >= spareShare {
			limit = s.most
		}
		if s.seatNext(limit) {
			load = nil
		}
	}
}

func (s *seating) seatNext(limit int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) == 0 || len(s.seated) >= limit {
		return false
	}
	next := s.waiting[0]
	s.waiting, s.seated[next.name] = s.waiting[1:], time.Now()
	close(next.admitted)
	return true
}

func (s *seating) leave(test string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = append(s.ended, timedTest{test, time.Since(s.seated[test])})
	delete(s.seated, test)
}

func (s *seating) charge(test string, used time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used[test] += used
}

// printSlowest lists the tests that held a seat longest. The times of go test include the wait for one.
func (s *seating) printSlowest(out io.Writer, count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ended) < 2 {
		return
	}
	slices.SortFunc(s.ended, func(a, b timedTest) int { return cmp.Compare(b.took, a.took) })
	fmt.Fprintln(out, "The slowest tests, without their wait for a seat, and the CPU time of their own nodes:")
	for _, test := range s.ended[:min(count, len(s.ended))] {
		fmt.Fprintf(out, "%5.0fs %4.0fs %s\n", test.took.Seconds(), s.used[test.name].Seconds(), test.name)
	}
}

// setting reads a number from the environment, with count as its default.
func setting(variable string, count int) int {
	if value := os.Getenv(variable); value != "" {
		var err error
		if count, err = strconv.Atoi(value); err != nil || count < 1 {
			fmt.Fprintf(os.Stderr, "%s=%s: want a number from 1 up\n", variable, value)
			os.Exit(2)
		}
	}
	return count
}

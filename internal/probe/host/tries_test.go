package host

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestBlockedReadsDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, release := newTries[int, int](3), make(chan struct{})
		var started atomic.Int32
		blocks := func() int {
			started.Add(1)
			<-release
			return 42
		}
		began := time.Now()
		for range 100 {
			for key := range 50 {
				if _, ok := pool.do(t.Context(), key, blocks); ok {
					t.Fatal("a blocked read gave a result")
				}
			}
		}
		if n, waited := started.Load(), time.Since(began); n != 3 || waited != 3*patience || !pool.exhausted() {
			t.Errorf("%d reads were started, and waited for for %s", n, waited)
		}

		close(release)
		synctest.Wait()
		if got, _ := pool.do(t.Context(), 0, func() int { return 1 }); got != 42 {
			t.Errorf("got %d rather than the late result", got)
		}
		time.Sleep(fresh)
		if got, _ := pool.do(t.Context(), 1, func() int { return 1 }); got != 1 {
			t.Errorf("got the stale result %d", got)
		}
	})
}

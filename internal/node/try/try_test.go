package try

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestBlockedReadsDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reads, pool, release := &Keyed[int, int]{}, NewPool(3), make(chan struct{})
		var started atomic.Int32
		blocks := func() int {
			started.Add(1)
			<-release
			return 42
		}
		began := time.Now()
		for range 100 {
			for key := range 50 {
				if _, ok := reads.Do(t.Context(), pool, key, blocks); ok {
					t.Fatal("a blocked read gave a result")
				}
			}
		}
		if n, waited := started.Load(), time.Since(began); n != 3 || waited != 3*Patience || !pool.Full() {
			t.Errorf("%d reads were started, and waited for for %s", n, waited)
		}

		close(release)
		synctest.Wait()
		if got, _ := reads.Do(t.Context(), pool, 0, func() int { return 1 }); got != 42 {
			t.Errorf("got %d rather than the late result", got)
		}
		time.Sleep(fresh)
		if got, _ := reads.Do(t.Context(), pool, 1, func() int { return 1 }); got != 1 {
			t.Errorf("got the stale result %d", got)
		}
	})
}

func TestOutstandingReadKeepsTheLastResultAndIsNotRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var o One[int]
		pool, next := NewPool(2), make(chan int, 1)
		read := func() int { return <-next }
		next <- 1
		if !o.Start(pool, read) || !o.Wait(t.Context()) || !Oldest(pool).IsZero() {
			t.Fatal("a read that ended is outstanding")
		}

		began := time.Now()
		o.Start(pool, read)
		WaitAll(t.Context(), time.Second, &o)
		if got, _ := o.Latest(); got != 1 || o.Start(pool, read) || !Oldest(NewPool(1), pool).Equal(began) {
			t.Errorf("while a read blocks, the result is %d and the oldest read is from %s", got, Oldest(pool))
		}
		next <- 2
		o.Wait(t.Context())
		if got, ended := o.Latest(); got != 2 || ended.Sub(began) != time.Second {
			t.Errorf("got %d after %s", got, ended.Sub(began))
		}
	})
}

package lab

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
)

var (
	// seats limits how many tests run at once, on shared nodes and private ones together, so that the machine keeps time
	// to spare. On a saturated one a healthy step takes longer than a short budget, and a fault strikes late.
	seats  = make(chan struct{}, setting("CRILENS_LAB_TESTS", min(runtime.GOMAXPROCS(0)+1, 8)))
	seated sync.Map
)

// takeSeat waits for a seat, unless the test or a parent has one: tests that each wait for a second would deadlock.
func takeSeat(t T) {
	for name := t.Name(); name != ""; name = name[:max(0, strings.LastIndex(name, "/"))] {
		if _, has := seated.Load(name); has {
			return
		}
	}
	seats <- struct{}{}
	seated.Store(t.Name(), true)
	t.Cleanup(func() {
		seated.Delete(t.Name())
		<-seats
	})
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

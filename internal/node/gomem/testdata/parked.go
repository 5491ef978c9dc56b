// Parked has a goroutine in each kind of wait, until its input ends. It builds with Go 1.19.
package main

import (
	"io"
	"os"
	"strings"
	"sync"
	"time"
)

type pod struct {
	uid  string
	next *pod
}

var (
	mutex sync.Mutex
	rw    sync.RWMutex
	keep  []*pod
	sink  string
)

//go:noinline
func holds(m *sync.Mutex, held chan struct{}) {
	m.Lock()
	defer m.Unlock()
	close(held)
	time.Sleep(time.Hour)
}

//go:noinline
func locks(m *sync.Mutex) { m.Lock(); sink = "" }

//go:noinline
func reads() { rw.RLock(); sink = "" }

//go:noinline
func selects(p *pod) {
	a, b := make(chan int), make(chan int)
	go receives(b, nil)
	select {
	case <-a:
	case <-b:
	}
	sink = p.uid
}

//go:noinline
func receives(c chan int, p *pod) { <-c; close(c); sink = p.uid }

func main() {
	// These lie side by side in the heap.
	for _, uid := range []string{"neighbour", "near", "neighbour", "far", "neighbour"} {
		keep = append(keep, &pod{uid: strings.Clone("/pods/" + uid + "/volumes")})
	}
	keep[1].next = keep[3]
	held := make(chan struct{})
	go holds(&mutex, held)
	<-held
	rw.Lock()
	go locks(&mutex)
	go reads()
	go selects(keep[1])
	_, _ = io.Copy(io.Discard, os.Stdin)
}

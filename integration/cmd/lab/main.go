// Lab runs a throwaway node outside a test, for make lab, make demo, make critest and make bench.
package main

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"

	"github.com/crilens/crilens/integration/internal/bench"
)

func main() {
	commands := map[string]func(*run, []string){
		"shell": shell, "demo": demo, "pictures": pictures, "critest": critest, "bench": benchmark, "bench-kubectl": benchKubectl, "measure": measure,
	}
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: lab shell [FLAG...] [COMMAND...] | demo | pictures DIR | critest | bench [FLAG...] [PART...] | bench-kubectl")
		os.Exit(2)
	}
	r := &run{name: os.Args[1]}
	r.do(func() { commands[r.name](r, os.Args[2:]) })
	for _, cleanup := range slices.Backward(r.cleanups) {
		r.do(cleanup)
	}
	if r.failed {
		os.Exit(1)
	}
}

func benchmark(r *run, args []string) { bench.Run(r, args) }

// run stands in for a test. It needs no signal handler: a node's keeper cleans up however this process ends.
type run struct {
	name     string
	failed   bool
	cleanups []func()
}

// do gives work a goroutine of its own, for Fatalf to end.
func (*run) do(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	<-done
}

func (*run) Helper()            {}
func (*run) Output() io.Writer  { return os.Stderr }
func (r *run) Name() string     { return r.name }
func (r *run) Failed() bool     { return r.failed }
func (r *run) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }

func (*run) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (r *run) Errorf(format string, args ...any) {
	r.failed = true
	r.Logf("lab: "+format, args...)
}

func (r *run) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

func (r *run) Skipf(format string, args ...any) { r.Fatalf(format, args...) }

// Labnode is every program that the lab needs inside or around a node: its keeper, its PID 1 and the faults. It is
// apart from the tests because it runs for each CNI and runc call, and so must be small and start at once.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/crilens/crilens/integration/internal/lab/fault"
	"github.com/crilens/crilens/integration/internal/lab/machine"
)

// A fault blocks the first thread, as it would in a program that has only one.
func init() { runtime.LockOSThread() }

func main() {
	run := machine.Main
	for path, program := range fault.Programs {
		if filepath.Base(path) == filepath.Base(os.Args[0]) {
			run = program
		}
	}
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", filepath.Base(os.Args[0]), err)
		os.Exit(1)
	}
}

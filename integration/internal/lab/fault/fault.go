// Package fault holds the programs that misbehave on a lab node: a CNI plugin, a wrapper around runc, a holder of a
// file lock and a filesystem that never answers. A test arms one by writing a Hang into Dir, and lifts it by removing
// the file.
package fault

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Dir holds a file NAME.json for each armed fault, and NAME.json.hit once it has struck, with a PID per line.
const Dir = "/run/lab/faults"

// The programs are copies of one executable, which acts on its own name. Each has a file of its own, so that /proc
// shows that name.
const (
	CNIPlugin   = "/opt/cni/bin/lab-cni"
	RuncWrapper = "/opt/lab/runc"
	LockWaiter  = "/opt/lab/iptables"
	LockHolder  = "/opt/lab/iptables-restore"
	StoreLocker = "/opt/lab/podman"
	CNIChild    = "/opt/lab/cni-child"
	DeadFS      = "/opt/lab/deadfs"
	Flock       = "/opt/lab/flock"
	UnixClient  = "/opt/lab/unix-client"
	UnixServer  = "/opt/lab/unix-server"
)

// Programs maps each program's path to its main function.
var Programs = map[string]func(args []string) error{
	CNIPlugin:   cniPlugin,
	RuncWrapper: runcWrapper,
	LockWaiter:  waitForLock,
	LockHolder:  holder(waitForLock),
	StoreLocker: holder(waitForPOSIXLock),
	CNIChild:    func(args []string) error { sleepUntilLifted(args[0]); return nil },
	DeadFS:      deadFS,
	Flock:       flock,
	UnixClient:  askUnix,
	UnixServer:  serveUnix,
}

// Hang says which runs of which program hang. An empty Namespace matches every pod.
type Hang struct {
	Program, Verb  string
	Namespace, Pod string
	// Container is empty for the sandbox.
	Container string
	Once      bool
	// Child, if set, is a command that the program waits for instead of sleeping.
	Child []string
	// ChildSurvives lets the child outlive the program, holding its output open.
	ChildSurvives bool
	// Error, if set, has the CNI plugin fail with this message instead of hanging.
	Error string
}

// strike returns the armed fault that applies to this run, and its file.
func strike(program, verb, namespace, pod, container string) (Hang, string, bool) {
	files, _ := filepath.Glob(filepath.Join(Dir, "*.json"))
	for _, file := range files {
		var hang Hang
		if data, err := os.ReadFile(file); err != nil || json.Unmarshal(data, &hang) != nil {
			continue
		}
		if hang.Program != program || hang.Verb != verb || hang.Container != container {
			continue
		}
		if hang.Namespace != "" && (hang.Namespace != namespace || hang.Pod != pod) {
			continue
		}
		if recordHit(file, hang.Once) == nil {
			return hang, file, true
		}
	}
	return Hang{}, "", false
}

func recordHit(file string, onlyFirst bool) error {
	flags := os.O_WRONLY | os.O_CREATE | os.O_APPEND
	if onlyFirst {
		flags |= os.O_EXCL
	}
	hits, err := os.OpenFile(file+".hit", flags, 0o644)
	if err != nil {
		return err
	}
	defer hits.Close()
	_, err = fmt.Fprintln(hits, os.Getpid())
	return err
}

// sleepUntilLifted sleeps in the kernel, as the sleep command would, and not on a timer of Go's.
func sleepUntilLifted(file string) {
	nap := unix.NsecToTimespec(int64(250 * time.Millisecond))
	for unix.Access(file, unix.F_OK) == nil {
		_ = unix.Nanosleep(&nap, nil)
	}
}

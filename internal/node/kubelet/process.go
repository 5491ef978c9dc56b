// Package kubelet finds the node's kubelet and reads how it is configured. It changes nothing.
package kubelet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/text/lazy"
)

// ErrNotFound means that no kubelet runs on the host. It is routine at boot.
var ErrNotFound = errors.New("no kubelet process is running on this host")

// Program is the name of an executable that runs a kubelet.
type Program string

// The programs. RKE2 and k0s start a Standalone kubelet as their child.
const (
	Standalone Program = "kubelet"
	K3s        Program = "k3s"
	// Kubelite is MicroK8s's.
	Kubelite Program = "kubelite"
)

// programs is keyed by a process's name. With --log, k3s starts itself again as /proc/self/exe.
var programs = map[string]Program{"kubelet": Standalone, "kubelite": Kubelite, "k3s-server": K3s, "k3s-agent": K3s, "k3s": K3s, "exe": K3s}

// Process is a running kubelet, or the process that has one built in.
type Process struct {
	PID     int
	Program Program
	// Unit is the systemd service in whose cgroup it runs, if any.
	Unit string
	// Exited is when a Tracker found it gone. PID is then zero.
	Exited time.Time
	Settings

	proc    procRoot
	started time.Duration // since boot: tells this process from a later one with its PID
}

// Find returns the host's kubelet. Among several it prefers one of peers, the processes connected to the relay, and
// then the oldest.
//
// Callers load the kubeconfig that the result names, as root, and a kubeconfig can run programs. So only a process
// that is as privileged as the caller counts: see procRoot.trusted.
func Find(peers ...int) (Process, error) { return procRoot{proc.Node}.find(peers) }

// Alive reports whether the same process still runs.
func (p Process) Alive() bool {
	started, ok := p.proc.startTime(p.PID)
	return p.PID != 0 && ok && started == p.started
}

// procRoot is the proc filesystem in which to search.
type procRoot struct{ proc.FS }

func (r procRoot) find(peers []int) (Process, error) {
	found := r.kubelets(peers)
	if len(found) == 0 {
		found = r.kubelets(r.PIDs())
	}
	if len(found) == 0 {
		return Process{}, ErrNotFound
	}
	p := slices.MinFunc(found, func(a, b Process) int { return cmp.Compare(a.started, b.started) })

	p.Settings = r.settings(p)
	// Checked after the reads, so that they cannot have come from a newer process with the same PID.
	if len(r.Args(p.PID)) == 0 || r.Link(p.PID, "cwd") == "" || !p.Alive() {
		return Process{}, ErrNotFound
	}
	return p, nil
}

func (r procRoot) settings(p Process) Settings {
	args, cwd := r.Args(p.PID), r.Link(p.PID, "cwd")
	switch {
	case len(args) == 0:
		return Settings{}
	case p.Program == K3s:
		return r.k3s(p).settings(cwd)
	case p.Program == Kubelite:
		return kubeliteSettings(args[1:], r.Environ(p.PID), cwd)
	}
	return ReadSettings(args[1:], cwd)
}

var serviceCgroup = lazy.Regexp(`(?m)/([^/\n]+\.service)$`)

func (r procRoot) unit(pid int) string {
	if m := serviceCgroup().FindStringSubmatch(proc.Text(r.Path(pid, "cgroup"))); m != nil {
		return m[1]
	}
	return ""
}

func (r procRoot) kubelets(pids []int) []Process {
	var found []Process
	for _, pid := range pids {
		comm, _ := os.ReadFile(r.Path(pid, "comm"))
		program, known := programs[strings.TrimSuffix(string(comm), "\n")]
		if !known {
			continue
		}
		started, ok := r.startTime(pid)
		p := Process{PID: pid, Program: program, Unit: r.unit(pid), proc: r, started: started}
		if ok && r.trusted(pid, program) && (program != K3s || r.k3sRunsKubelet(p)) {
			found = append(found, p)
		}
	}
	return found
}

// trusted rules out whatever a pod or an ordinary user can start under the kubelet's name.
func (r procRoot) trusted(pid int, program Program) bool {
	for _, ns := range []string{"ns/pid", "ns/user"} {
		theirs, err := os.Readlink(r.Path(pid, ns))
		ours, _ := os.Readlink(r.OwnPath(ns))
		if err != nil || theirs != ours {
			return false
		}
	}
	// A link named kubelet gives any setuid program that name and arguments of the user's choice, but not this path.
	if !strings.HasPrefix(filepath.Base(r.Link(pid, "exe")), string(program)) {
		return false
	}
	if !r.privileged(pid) || r.inPod(pid) && !r.inPod(1) {
		return false
	}
	// A pod with hostPID shares the namespaces above, but not the root directory. Mount namespaces cannot tell, since
	// systemd gives a sandboxed service one of its own.
	theirs, err := identify(r.Path(pid, "root"))
	ours, _ := identify(r.OwnPath("root"))
	return err == nil && theirs == ours
}

func (r procRoot) privileged(pid int) bool {
	status, ok := r.Status(pid)
	return ok && !slices.ContainsFunc(status.UIDs[:], func(uid int) bool { return uid != 0 && uid != os.Geteuid() })
}

func (r procRoot) inPod(pid int) bool {
	cgroups, _ := os.ReadFile(r.Path(pid, "cgroup"))
	return strings.Contains(string(cgroups), "kubepods") || strings.Contains(string(cgroups), "/k8s.io/")
}

// identify uses cached attributes only, as a pod's root may be on a filesystem that does not answer.
func identify(path string) (proc.FileID, error) {
	var st unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &st)
	return proc.FileID{Device: fmt.Sprintf("%d:%d", st.Dev_major, st.Dev_minor), Inode: st.Ino}, err
}

func (r procRoot) startTime(pid int) (time.Duration, bool) {
	stat, ok := r.Stat(pid)
	return stat.Start, ok && stat.State != 'Z' && stat.State != 'X'
}

// Tracker keeps track of the kubelet's process, which comes and goes.
type Tracker struct {
	process atomic.Pointer[Process] // the last one that was found, with no PID once it has exited
	peers   atomic.Pointer[[]int]
	// dialled is the PID of the last kubelet that was seen to have a connection to the runtime or to a relay.
	dialled atomic.Int64
}

// Follow searches again whenever the kubelet has gone, until ctx ends.
func (k *Tracker) Follow(ctx context.Context, runtimeSocket string) {
	for misses := 0; ctx.Err() == nil; {
		// A kubelet that runs in a container is never found.
		period := time.Second
		if misses > 0 {
			period = time.Duration(1+min(misses/60, 9)) * time.Second / 2
		}
		try.Pause(ctx, period)
		if misses++; k.Find() {
			misses = 0
			if p := k.Latest(); k.Dialled() || slices.Contains(k.connected(), p.PID) || hasDialled(p.PID, p.Program, runtimeSocket) {
				k.dialled.Store(int64(p.PID))
			}
		}
	}
}

// Find reports whether a kubelet runs.
func (k *Tracker) Find() bool {
	last, peers := k.Latest(), k.connected()
	if last.PID != 0 && (slices.Contains(peers, last.PID) || last.Alive()) { // a connection ends with its process
		return true
	}
	found, err := Find(peers...)
	if err != nil {
		if found, found.PID = last, 0; last.PID != 0 {
			found.Exited = time.Now()
		}
	}
	k.process.Store(&found)
	return err == nil
}

// hasDialled reports whether the process is connected to that socket, or so old that it must have tried.
func hasDialled(pid int, program Program, endpoint string) bool {
	const slowestStart, maxDescriptors = 5 * time.Minute, 1024
	view := proc.Node.View()
	if stat, _ := view.Stat(pid); time.Since(proc.BootTime().Add(stat.Start)) > slowestStart {
		return true
	}
	if program == K3s {
		return false // it talks to its containerd long before it starts the kubelet
	}
	peers := view.Peers()
	for _, target := range view.Descriptors(pid, maxDescriptors) {
		if peer, ok := peers[target]; ok && socket.Canonical(peer.Address) == socket.Canonical(endpoint) {
			return true
		}
	}
	return false
}

// Dialled reports whether the kubelet has got as far as connecting, which on a slow machine takes minutes.
func (k *Tracker) Dialled() bool { return k.dialled.Load() == int64(k.Latest().PID) }

// Latest returns the last kubelet that was found, with no PID if that has exited.
func (k *Tracker) Latest() Process { return *cmp.Or(k.process.Load(), &Process{}) }

// Prefer names the processes that are connected to a relay.
func (k *Tracker) Prefer(peers []int) { k.peers.Store(&peers) }

func (k *Tracker) connected() []int { return *cmp.Or(k.peers.Load(), new([]int)) }

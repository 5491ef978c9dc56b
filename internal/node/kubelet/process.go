// Package kubelet finds the node's kubelet and reads how it is configured. It changes nothing.
package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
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

var serviceCgroup = regexp.MustCompile(`(?m)/([^/\n]+\.service)$`)

func (r procRoot) unit(pid int) string {
	if m := serviceCgroup.FindStringSubmatch(proc.Text(r.Path(pid, "cgroup"))); m != nil {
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

package evidence

import (
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"
)

// Host is what /proc and the shim show of one pod. For a call that concerns the whole node, it has only the shims
// that do not answer. All its text is safe to print.
type Host struct {
	// At is when this was seen, which is before the inspection if that ran out of time.
	At time.Time
	// Processes work for the pod. Each is followed by its descendants.
	Processes []Process
	// Omitted counts the processes that were left out to keep the list short.
	Omitted int
	Shims   []Shim
	// Blocked are threads of the runtime and the kubelet that are asleep on one of the pod's files or volumes.
	Blocked []BlockedThread
	Walk    *FileWalk
}

// NodeHost is what /proc shows of the node as a whole.
type NodeHost struct {
	// Runtime and Kubelet have a zero PID if they were not found.
	Runtime, Kubelet Process
	Pressure         *IOPressure // nil if the kernel keeps no figures
	Kernel           string      // its release
	// CPUPressure is the percentage of the last ten seconds in which some task waited for a processor; zero if the kernel
	// keeps no figures.
	CPUPressure float64
	// Suspended names the suspended device-mapper devices. It is read only while a thread is blocked.
	Suspended []string
	// Blind says why processes may be missing from the evidence.
	Blind string
}

// IOPressure is the percentage of the last ten seconds that was spent waiting for a disk.
type IOPressure struct {
	Some, Full float64 // by some task of the node, and by all
	Runtime    float64 // by some task in the runtime's cgroup; without cgroup v2, the same as Some
}

// Role is what a process does for a pod. A descendant has the role of its ancestor, unless it has one of its own.
type Role string

// A process inside a container is always InContainer, whatever it calls itself.
const (
	AsRuntime    Role = "runtime"
	AsKubelet    Role = "kubelet"
	AsCNIPlugin  Role = "CNI plugin"
	AsShim       Role = "shim" // or conmon
	AsOCIRuntime Role = "OCI runtime"
	AsMounter    Role = "mount helper"
	InContainer  Role = "container"
)

// Process is a process on the node.
type Process struct {
	PID     int
	Name    string // of its executable
	Role    Role
	Started time.Time
	// Depth is the number of its ancestors in Host.Processes.
	Depth int
	// Head is set on the topmost process of its role: the plugin, the runc command, or what runc started.
	Head bool
	// Verb is the command of a CNI plugin or an OCI runtime, such as "ADD" or "create".
	Verb string
	// ContainerID is the container or sandbox that the process is in, or that an OCI runtime is working on.
	ContainerID string
	// Main is set on a container's main process and its descendants, as opposed to those of a hook or probe.
	Main bool
	// Strayed is set on what runc's shim has as the main process of a container, if it is in no container's cgroup.
	Strayed bool
	// HoldsExecOutput is set if it has a pipe open that the shim reads and that is not a container's own output. That is
	// looked at only while a hook runs.
	HoldsExecOutput bool
	// Orphan is set on what a CNI plugin left behind, if the runtime is still reading its output. Plugin is then that
	// plugin's name, if it was seen alive.
	Orphan bool
	Plugin string

	// Stopped is set while a signal or a debugger keeps it from running.
	Stopped bool
	// FrozenBy is the control file of the cgroup that has kept it frozen since an earlier inspection.
	FrozenBy string
	// Dying is for how long it has been seen to outlive SIGKILL or its own exit.
	Dying time.Duration
	// Unreaped is the dead process that keeps this one's PID namespace from ending, and Reaper its parent.
	Unreaped, Reaper ProcessRef
	// Sigterm is what it does with that signal.
	Sigterm Disposition
	// NamespaceInit is set if it is PID 1 of its PID namespace.
	NamespaceInit bool

	Wait Wait
	CPU  CPUUse
	// Threads has the first thread and those that are busy or blocked; Idle counts the rest.
	Threads []Thread
	Idle    int
}

// Disposition is what a process does with a signal. It is zero if that is not known.
type Disposition int

// The dispositions of a signal.
const (
	SignalDefault Disposition = iota + 1
	SignalCaught
	SignalBlocked // or waited for
	SignalIgnored
	SignalPending // sent, and not taken, whatever the process would do with it
)

// ProcessRef names a process that does not work for the pod. It is zero if the process is not known.
type ProcessRef struct {
	PID  int
	Name string
}

// Thread is where one thread is in the kernel.
type Thread struct {
	TID   int
	State byte // as ps shows it
	Wchan string
	Stack []string // innermost first
	// Asleep is for how long it has been seen not to wake even once.
	Asleep time.Duration
	// File is what its system call is about. It is left out for a container's process, as it may be an argument.
	File  string
	Mount Mount
}

// Mount is a mounted filesystem. Point is its place on the node, and Inside its place in a container.
type Mount struct {
	Point, Inside string
	Type, Device  string
	Remote        bool   // a server or a daemon has to answer for it
	Server        string // its address, if that is known
	// Suspended names the suspended device-mapper device that it is on.
	Suspended string
}

// BlockedThread is a thread of the runtime or the kubelet.
type BlockedThread struct {
	Of   ProcessRef
	Role Role
	Thread
	Volume string // the pod's volume that it is asleep on, if any
}

// WaitKind is the sort of thing that a process waits for.
type WaitKind int

// The kinds of wait that name another party.
const (
	ForLock WaitKind = iota + 1
	ForSocket
)

// Wait is what a CNI plugin, an OCI runtime or one of their descendants waits for. It is zero if that is not known.
type Wait struct {
	Kind WaitKind
	On   string     // the locked file, or the address of the socket's far end
	By   ProcessRef // who holds the lock, or listens
	// Others counts the other processes that wait for the lock.
	Others int
}

// Shim is how a pod's shim answers.
type Shim struct {
	Pod     PodRef
	Process Process
	Version int // of the task API that answered
	// Unanswered is the call that is outstanding, "Connect" or "State", and Silent for how long it has been.
	Unanswered string
	Silent     time.Duration
	// Runs is the OCI runtime command that it is waiting for, if any.
	Runs ProcessRef
	// Failure says why it could not be asked.
	Failure string
	// Tasks is its last answer.
	Tasks []Task
}

// Task is a shim's view of a container or sandbox.
type Task struct {
	ID, State string
	PID       int
	// Since is when the shim first gave that state.
	Since time.Time
}

// FileWalk is the runtime going through the files of a volume.
type FileWalk struct {
	Dir string
	// Volume is the pod's volume, or empty for one that the image declares.
	Volume string
	// Files counts the different files that the runtime was caught with, between Since and the latest inspection.
	Files int
	Since time.Time
}

// Heads yields each topmost process of a role, followed by its descendants.
func (h Host) Heads(role Role) iter.Seq[[]Process] {
	return func(yield func([]Process) bool) {
		for i, p := range h.Processes {
			if !p.Head || p.Role != role {
				continue
			}
			end := i + 1
			for end < len(h.Processes) && h.Processes[end].Depth > p.Depth {
				end++
			}
			if !yield(h.Processes[i:end]) {
				return
			}
		}
	}
}

// Halted reports whether the process is stopped or frozen.
func (p Process) Halted() bool { return p.Stopped || p.FrozenBy != "" }

// Runnable reports whether the process only lacks a processor, as on a loaded node.
func (p Process) Runnable() bool {
	return slices.ContainsFunc(p.Threads, func(t Thread) bool { return t.State == 'R' })
}

func (r ProcessRef) String() string { return fmt.Sprintf("%s (%d)", r.Name, r.PID) }

// Ref names the process.
func (p Process) Ref() ProcessRef { return ProcessRef{PID: p.PID, Name: p.Name} }

// Frames is the thread's kernel stack, or as much of it as wchan gives away.
func (t Thread) Frames() []string {
	if len(t.Stack) == 0 && t.Wchan != "" {
		return []string{t.Wchan}
	}
	return t.Stack
}

// In reports whether one of the thread's kernel functions starts with one of the prefixes.
func (t Thread) In(prefixes ...string) bool {
	return slices.ContainsFunc(t.Frames(), func(frame string) bool {
		frame = strings.TrimLeft(frame, "_")
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(frame, prefix) })
	})
}

// Systemd is how the daemons answer through which the kubelet and the OCI runtime make and remove cgroups. It is zero
// unless the node uses the systemd cgroup driver.
type Systemd struct {
	// Manager is systemd itself, and Bus the system's D-Bus daemon.
	Manager, Bus Daemon
}

// Daemon is a process that serves a socket. Its PID is zero unless it is silent and was found.
type Daemon struct {
	Process
	Socket string
	// Silent is for how long it has left a new connection unanswered.
	Silent time.Duration
}

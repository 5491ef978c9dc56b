package evidence

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/waitfor"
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
	// Waits has what the processes wait for that a step can be waiting for, whichever pod that leads to.
	Waits waitfor.Graph
}

// NodeHost is what /proc shows of the node as a whole.
type NodeHost struct {
	// Runtime and Kubelet have a zero PID if they were not found.
	Runtime, Kubelet Process
	Pressure         *IOPressure // nil if the kernel keeps no figures
	Kernel           string      // its release
	// Suspended names the suspended device-mapper devices. It is read only while a thread is blocked.
	Suspended []string
	// Waits has what the threads of the runtime and the kubelet are blocked on, and what the plugins and the agents that
	// are not Ready wait for.
	Waits waitfor.Graph
	// Spools has a pull for each directory that fits Profile.Spools, which need not be the runtime's. Its ID is the
	// directory's name, and it has only Since, Layers and Idle besides.
	Spools []Pull `json:"-"`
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
	// Key stands for it in a graph of waits.
	Key waitfor.Key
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
	// Sigterm is what it does with that signal.
	Sigterm Disposition
	// NamespaceInit is set if it is PID 1 of its PID namespace.
	NamespaceInit bool

	CPU CPUUse
	// MajorFaults is how often it has waited for the disk to give it a page.
	MajorFaults int64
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

// Trees returns each topmost process of a role, followed by its descendants.
func (h Host) Trees(role Role) (trees [][]Process) {
	for i, p := range h.Processes {
		if p.Head && p.Role == role {
			end := i + 1
			for end < len(h.Processes) && h.Processes[end].Depth > p.Depth {
				end++
			}
			trees = append(trees, h.Processes[i:end])
		}
	}
	return trees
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

// Party is the process as a party to a wait.
func (p Process) Party() waitfor.Node {
	n := waitfor.Node{Name: p.Name, PID: p.PID, Began: p.Started, Concurrent: len(p.Threads)+p.Idle > 1}
	if len(p.Threads) > 0 {
		n.For, n.Stack = p.Threads[0].Asleep, p.Threads[0].Frames()
	}
	if p.Stopped {
		n.State = waitfor.Stopped
	} else if p.Runnable() && !n.Concurrent {
		n.State = waitfor.Running
	}
	return n
}

// Pauses reports whether the process is a command such as sleep, which waits for nobody.
func (p Process) Pauses() bool {
	return len(p.Threads) == 1 && p.Idle == 0 && p.Threads[0].In("do_nanosleep", "hrtimer_nanosleep")
}

// Key stands for a thread of the runtime or the kubelet in a graph of waits.
func (t Thread) Key() waitfor.Key { return waitfor.Key{Kind: waitfor.Thread, ID: strconv.Itoa(t.TID)} }

// BlockedOn returns the filesystem from which the thread does not wake, if that is frozen, its device is suspended, or its
// server is gone. The device or the server follows it.
func (t Thread) BlockedOn() waitfor.Graph {
	m, remote := t.Mount, t.RemoteFilesystem()
	if remote != "" && !m.Remote {
		m = Mount{} // a link that was not followed has led elsewhere
	}
	mount := waitfor.Vertex{
		Key:  waitfor.Key{Kind: waitfor.Mount, ID: cmp.Or(m.Device, fmt.Sprint("of thread ", t.TID))},
		Node: waitfor.Node{Name: m.Point, Detail: cmp.Or(remote, m.Type)},
	}
	behind := func(verb waitfor.Verb, kind waitfor.Kind, name string, state waitfor.State) waitfor.Graph {
		mount.Edges = []waitfor.Edge{{To: waitfor.Key{Kind: kind, ID: name}, Verb: verb, Proof: waitfor.Kernel}}
		return waitfor.Graph{mount, {Key: mount.Edges[0].To, Node: waitfor.Node{Name: name, State: state}}}
	}
	switch {
	case t.Asleep < HangsAfter:
		return nil
	case m.Suspended != "" && t.State == 'D':
		return behind(waitfor.BlockedOn, waitfor.Device, m.Suspended, waitfor.Suspended)
	// This is the lock that a writer takes. Moving a task between cgroups takes one of the same kind.
	case t.In("percpu_rwsem_wait", "percpu_down_read") && !t.In("cgroup") && t.In("sb_start_", "mnt_want_write", "vfs_write", "vfs_fallocate",
		"do_iter_write", "do_page_mkwrite", "do_sys_ftruncate", "do_ftruncate", "do_splice", "xfs_trans_alloc"):
		mount.Node.State = waitfor.Frozen
	case remote == "":
		return nil
	case m.Server != "":
		return behind(waitfor.ServedBy, waitfor.Peer, m.Server, waitfor.Silent)
	default:
		mount.Node.State = waitfor.Silent
	}
	return waitfor.Graph{mount}
}

// RemoteFilesystem names the kind of filesystem whose server or daemon the thread waits for, if it does.
func (t Thread) RemoteFilesystem() string {
	switch {
	case t.In("fuse_dev_", "fuse_uring_"): // a FUSE daemon, waiting for work
		return ""
	case t.In("nfs4_retry_setlk", "nlmclnt_wait", "nlmclnt_block", "fuse_setlk") && !t.In("rpc_wait_"): // another client has a file lock
		return ""
	case t.In("fuse_", "request_wait_answer"):
		return "FUSE"
	case t.In("nfs_", "nfs3_", "nfs4_", "rpc_wait_"):
		return "NFS"
	case t.In("cifs_", "smb2_", "SMB2_"):
		return "SMB"
	case t.In("ceph_"):
		return "CephFS"
	case t.In("v9fs_", "p9_"):
		return "9P"
	case t.In("autofs_wait"):
		return "autofs"
	case t.State != 'D' || !t.Mount.Remote:
		return ""
	case strings.HasPrefix(t.Mount.Type, "fuse"): // queued behind another thread, for a page or a directory's lock
		return "FUSE"
	}
	return t.Mount.Type
}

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

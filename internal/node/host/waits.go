package host

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// The functions in this file and the next say what any process of the node waits for. They are the node's waitfor.Source.

// maxEdges bounds a process's children and connections that are followed, and a file's holders.
const maxEdges = 8

// Prefixes of the kernel's functions in which a thread waits.
var (
	onFile  = []string{"fuse_", "request_wait_answer", "nfs", "ceph_", "cifs_", "p9_", "autofs_", "fanotify_handle_event", "wait_for_partner", "fifo_open"}
	onLock  = []string{"locks_lock_inode_wait", "flock_lock_inode", "posix_lock_inode", "fcntl_setlk", "do_lock_file_wait"}
	onChild = []string{"do_wait", "kernel_wait", "sigsuspend", "do_sigtimedwait", "kernel_clone"}
)

// party adds a process to the graph.
func (ins *inspection) party(p *process) waitfor.Key {
	return ins.parties.Add(p.key().party(), func(ctx context.Context) (waitfor.Node, []waitfor.Edge) {
		seen := ins.inspectAny(ctx, p)
		node := seen.Party()
		node.Owner = ins.ownerOf(ctx, p)
		// The two daemons wait for much at once. Their goroutines and blocked threads tell which wait is whose.
		if p == ins.runtime || p == ins.kubelet || seen.Stopped || len(seen.Threads) == 0 {
			return node, nil
		}
		if edges := ins.provenWaits(ctx, p, seen, &node); len(edges) > 0 || p.Exiting {
			return node, edges
		}
		if programs := ins.repeats(ctx, p); programs != "" {
			node.State, node.Detail = waitfor.Looping, programs
		}
		children := ins.children(ctx, p, seen, node.State == waitfor.Looping)
		if len(children) > 0 && children[0].Proof == waitfor.Kernel && node.State != waitfor.Looping || seen.Pauses() && node.For > forgetAfter {
			return node, children
		}
		return node, slices.Concat(ins.tries(ctx, p, node), children, ins.idleConnections(ctx, p, seen))
	})
}

// inspectAny is inspect for a process whose place in a pod is not known.
func (ins *inspection) inspectAny(ctx context.Context, p *process) evidence.Process {
	switch id := ins.identify(ctx, p); {
	case id == nil || id.container != "":
		return ins.inspect(ctx, p, evidence.Process{Role: evidence.InContainer})
	case id.server != "":
		return ins.inspect(ctx, p, evidence.Process{Role: evidence.AsMounter})
	}
	return ins.inspect(ctx, p, evidence.Process{})
}

func (ins *inspection) ownerOf(ctx context.Context, p *process) waitfor.Owner {
	id := cmp.Or(ins.identify(ctx, p), &identity{})
	if held := ins.node.Runtime.Pods[ins.owners[id.container]]; held != nil {
		return waitfor.Owner{Namespace: held.Pod.Namespace, Pod: held.Pod.Name, UID: held.Pod.UID, Container: held.NameOf(id.container), ContainerID: id.container}
	}
	return waitfor.Owner{Unit: id.unit}
}

// provenWaits finds what the kernel shows to hold a process, and notes in its node the thread that is held.
func (ins *inspection) provenWaits(ctx context.Context, p *process, seen evidence.Process, node *waitfor.Node) []waitfor.Edge {
	if seen.FrozenBy != "" {
		cgroup := ins.parties.Known(waitfor.Key{Kind: waitfor.Cgroup, ID: seen.FrozenBy}, waitfor.Node{Name: seen.FrozenBy, State: waitfor.Frozen})
		return proven(waitfor.HeldBy, cgroup)
	}
	for i, t := range seen.Threads {
		if edges := ins.threadWaits(ctx, p, p.seen.threads[i], t); len(edges) > 0 {
			node.For, node.File, node.Stack = t.Asleep, cmp.Or(t.File, t.Mount.Inside), t.Frames()
			return edges
		}
	}
	return nil
}

func proven(verb waitfor.Verb, keys ...waitfor.Key) (edges []waitfor.Edge) {
	for _, k := range keys {
		edges = append(edges, waitfor.Edge{To: k, Verb: verb, Proof: waitfor.Kernel})
	}
	return edges
}

// threadWaits goes by the function in which a thread sleeps, and by the descriptor of its system call.
func (ins *inspection) threadWaits(ctx context.Context, p *process, raw thread, t evidence.Thread) []waitfor.Edge {
	if mount := ins.mountOf(ctx, t); len(mount) > 0 {
		return proven(waitfor.BlockedOn, mount...)
	}
	fd, onDescriptor := raw.Call.Descriptor()
	// In a program with several threads, one that reads a pipe or a socket may only be waiting for work.
	alone := p.Threads == 1
	switch {
	case t.State == 'R' || ins.age(p) < settledAfter:
		return nil
	case t.In(onLock...):
		return proven(waitfor.WaitsFor, ins.queuedLock(ctx, descriptor{p.key(), fd}))
	case t.In("zap_pid_ns_processes"):
		return proven(waitfor.WaitsFor, ins.reapers(ctx, p)...)
	case t.In("fanotify_handle_event") && t.Asleep >= evidence.HangsAfter:
		if scanners := ins.holdersOf(ctx, "anon_inode:[fanotify]", func(proc.OpenFile) bool { return true }); len(scanners) == 1 {
			return proven(waitfor.HeldBy, scanners...)
		}
	case t.In("wait_for_partner", "fifo_open") && raw.located:
		name := safetext.Message(raw.file)
		return proven(waitfor.WaitsFor, ins.parties.Known(waitfor.Key{Kind: waitfor.Pipe, ID: raw.mount.Device + name}, waitfor.Node{Name: name, Detail: "nobody has opened its other end"}))
	case onDescriptor && (t.In("pipe_write", "anon_pipe_write") || alone && t.In("pipe_", "anon_pipe_", "fifo_")):
		return proven(waitfor.WaitsFor, ins.pipe(ctx, descriptor{p.key(), fd}, t.In("pipe_write", "anon_pipe_write", "fifo_pipe_write")))
	case onDescriptor && alone:
		return proven(waitfor.WaitsFor, ins.connections(ctx, p, ins.view.Descriptor(p.PID, fd))...)
	case t.In("hrtimer_nanosleep", "do_select"):
		return proven(waitfor.Tries, ins.polledLocks(ctx, p)...) // older iptables does not queue for its lock
	}
	return nil
}

// children lists a process's children, those in the kernel's hands and the youngest first: runc starts the container's
// init before the hook that both then wait for, and a shell the last command of a pipeline last.
func (ins *inspection) children(ctx context.Context, p *process, seen evidence.Process, loops bool) (edges []waitfor.Edge) {
	proof := waitfor.Guess
	if slices.ContainsFunc(seen.Threads, func(t evidence.Thread) bool { return t.In(onChild...) }) {
		proof = waitfor.Kernel
	}
	var blocked, foreground, background []waitfor.Edge
	for _, child := range slices.Backward(p.children) {
		if child.Dead() || len(foreground)+len(background) >= maxEdges && child.State != 'D' {
			continue
		}
		edge := waitfor.Edge{To: ins.party(child), Verb: waitfor.WaitsFor, Proof: proof}
		switch paused := ins.inspectAny(ctx, child).Pauses(); {
		case loops && (paused || ins.age(child) < settledAfter):
		// A shell has the jobs that it does not wait for ignore these two signals.
		case child.ignores(unix.SIGINT) && child.ignores(unix.SIGQUIT) && !p.ignores(unix.SIGINT):
			background = append(background, edge)
		case child.State == 'D':
			blocked = append(blocked, edge)
		default:
			foreground = append(foreground, edge)
		}
	}
	if edges = slices.Concat(blocked, foreground); len(edges) == 0 && !loops {
		edges = background
	}
	return edges[:min(len(edges), maxEdges)]
}

func (p *process) ignores(signal unix.Signal) bool {
	return len(p.seen.threads) > 0 && p.seen.threads[0].Ignored.Has(signal)
}

// reapers finds the parents of the dead processes in the PID namespace of init that are themselves outside it.
func (ins *inspection) reapers(ctx context.Context, init *process) (parents []waitfor.Key) {
	inside := ins.view.Link(init.PID, "ns/pid")
	for _, pid := range slices.Sorted(maps.Keys(ins.table)) {
		p := ins.table[pid]
		if parent := ins.table[p.Parent]; p.Dead() && parent != nil && ctx.Err() == nil && inside != "" &&
			ins.view.Link(pid, "ns/pid") == inside && ins.view.Link(parent.PID, "ns/pid") != inside {
			zombie := waitfor.Node{Name: ins.name(ctx, p), Detail: "it is dead, and not collected", PID: pid}
			parents = append(parents, ins.parties.Known(p.key().party(), zombie, proven(waitfor.HeldBy, ins.party(parent))...))
		}
	}
	return parents
}

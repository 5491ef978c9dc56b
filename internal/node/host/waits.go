package host

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// The functions in this file and in descriptors.go say what any process of the node waits for. They are the node's waitfor.Source.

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

// The functions below find the parties from which waits are followed.

const (
	maxParties = 128 // on the paths of one pod
	maxAgents  = 8
)

// awaited reports whether one of the pod's steps can be waiting for the process. A hook waits for its descendants only
// through its own process, while a stop waits for each.
func (ins *inspection) awaited(uid string, p evidence.Process) bool {
	if p.Role != evidence.InContainer {
		return p.Head && p.Role != evidence.AsShim
	}
	return p.HoldsExecOutput || slices.ContainsFunc(ins.steps, func(s evidence.Snapshot) bool {
		return s.Pod.UID == uid && s.Awaits(p) && (p.Head || s.Stopping())
	})
}

// blockedThreads has the threads of the runtime and the kubelet that have been asleep in one call on a file.
func (ins *inspection) blockedThreads(seen evidence.NodeHost) (roots []waitfor.Key) {
	for _, daemon := range []evidence.Process{seen.Runtime, seen.Kubelet} {
		for i, t := range daemon.Threads {
			if p := ins.table[daemon.PID]; p != nil && p.seen.threads[i].located && len(roots) < maxParties {
				roots = append(roots, ins.parties.Add(t.Key(), func(ctx context.Context) (waitfor.Node, []waitfor.Edge) {
					node := waitfor.Node{Name: daemon.Name, PID: p.PID, Owner: ins.ownerOf(ctx, p), For: t.Asleep, File: t.File, Stack: t.Frames()}
					return node, ins.threadWaits(ctx, p, p.seen.threads[i], t)
				}))
			}
		}
	}
	return roots
}

// inspectPlugins gives each plugin its process and its pod. It follows a survey.
func (ins *inspection) inspectPlugins(ctx context.Context, plugins []evidence.Plugin) (roots []waitfor.Key) {
	for i, plugin := range plugins {
		if p := ins.table[plugin.PID]; p != nil && !p.Dead() {
			owner := ins.ownerOf(ctx, p)
			plugins[i].Pod = evidence.PodRef{Namespace: owner.Namespace, Name: owner.Pod, UID: owner.UID}
			plugins[i].Process = ins.inspectAny(ctx, p)
			roots = append(roots, ins.party(p))
		}
	}
	return roots
}

// unreadyAgents has the pods that are not Ready and can write to the node, as what a step lacks may be theirs to make.
func (ins *inspection) unreadyAgents() (roots []waitfor.Key) {
	for _, uid := range slices.Sorted(maps.Keys(ins.node.Pods)) {
		pod := ins.node.Pods[uid].API
		if evidence.Ready(pod) || len(evidence.HostPaths(pod)) == 0 || len(ins.roots[uid]) == 0 || len(roots) == maxAgents {
			continue
		}
		roots = append(roots, ins.parties.Add(waitfor.Key{Kind: waitfor.Pod, ID: uid}, func(ctx context.Context) (_ waitfor.Node, edges []waitfor.Edge) {
			members, _ := ins.members(ctx, uid)
			for _, m := range members {
				if name := ins.ownerOf(ctx, m.process).Container; m.evidence.Head && m.evidence.Main && name != "" && !evidence.StatusOf(pod, name).Ready {
					edges = append(edges, waitfor.Edge{To: ins.party(m.process), Verb: waitfor.WaitsFor, Proof: waitfor.Record})
				}
			}
			return waitfor.Node{}, edges
		}))
	}
	return roots
}

// ownConnections joins a step to a connection of the daemon that works on it, by the port that its call is known to use:
// that of an HTTP hook, or of the image's registry.
func (ins *inspection) ownConnections(uid string) (roots []waitfor.Key) {
	for _, s := range ins.steps {
		daemon, address := ins.runtime, s.Dials()
		if s.Step.Is(step.Hook) {
			daemon = ins.kubelet
		}
		if s.Pod.UID != uid || daemon == nil || address == "" {
			continue
		}
		roots = append(roots, ins.parties.Add(s.CallKey(), func(ctx context.Context) (waitfor.Node, []waitfor.Edge) {
			return waitfor.Node{Name: ins.name(ctx, daemon), PID: daemon.PID, Began: s.Since}, ins.connectionTo(ctx, daemon, address, uid)
		}))
	}
	return roots
}

// loop is what the looks at a process have shown of one that tries again and again, and so has no one wait.
type loop struct {
	// child is its youngest child at the last look, and ran names the few latest. again is set once one has run twice.
	child key
	ran   []string
	again bool
	// traffic is that of its network namespace at the last look, or nil.
	traffic *proc.Traffic
	// peer is how its latest attempt to connect ended, which was seen at triedAt.
	peer    waitfor.Node
	triedAt time.Time
}

// repeats names the programs that a process keeps running, if it does.
func (ins *inspection) repeats(ctx context.Context, p *process) string {
	l := &p.loop
	if n := len(p.children); n > 0 && p.children[n-1].key() != l.child {
		name := ins.name(ctx, p.children[n-1])
		if ins.inspectAny(ctx, p.children[n-1]).Pauses() {
			name = ins.name(ctx, p) // the pause between turns says nothing of what they do
		}
		if l.again = l.again || slices.Contains(l.ran, name) && ins.table[l.child.pid] == nil; !slices.Contains(l.ran, name) {
			l.ran = append(l.ran[max(0, len(l.ran)-3):], name)
		}
		l.child = p.children[n-1].key()
	}
	// A child that has lasted longer than all the turns before it is a wait after all.
	if child := ins.table[l.child.pid]; !l.again || p.Threads > 1 || child != nil && ins.age(child) > child.Start-p.Start {
		return ""
	}
	// A shell's subshells and builtins go by its own name.
	others := slices.DeleteFunc(slices.Clone(l.ran), func(name string) bool { return name == ins.name(ctx, p) })
	return cmp.Or(strings.Join(others, ", "), waitfor.UnnamedLoop)
}

// tries says how a process's attempts to connect end. They are too short to be caught, but for those that get no answer,
// so it goes by the counters of the pod's network namespace. One attempt stands for those that follow, for a while.
func (ins *inspection) tries(ctx context.Context, p *process, node waitfor.Node) []waitfor.Edge {
	if node.Owner.UID == "" || ins.runtime == nil || ctx.Err() != nil {
		return nil
	}
	l, ownNetwork := &p.loop, ins.view.Link(p.PID, "ns/net") != ins.view.Link(ins.runtime.PID, "ns/net")
	saw := func(name string, state waitfor.State, detail string) {
		l.peer, l.triedAt = waitfor.Node{Name: name, State: state, Detail: detail}, time.Now()
	}
	if now, read := ins.view.Traffic(p.PID); read && ownNetwork {
		switch before := *cmp.Or(l.traffic, &now); {
		case now.Resent > before.Resent: // no answer, which the sockets show
		case now.Refused > before.Refused:
			dialled, answered := ins.view.Reset(p.PID)
			if saw(dialled, waitfor.Refusing, ""); answered != dialled {
				l.peer.Detail = "a rule in the pod redirects it to " + answered
			}
		case now.Dialled > before.Dialled && l.peer.State != waitfor.Silent: // a short timeout resends nothing
			l.triedAt = time.Time{}
		case now.Queries > before.Queries && now.Answers > before.Answers && time.Since(l.triedAt) > synSentFor:
			saw("", waitfor.Unresolved, "its queries are answered, and no connection follows")
		case now.Queries > before.Queries && now.Answers == 0:
			saw("", waitfor.Unresolved, "none of its queries is answered")
		}
		l.traffic = &now
	}
	own := ins.targets(ctx, p, maxOwnDescriptors)
	if loops := ownNetwork && node.State == waitfor.Looping; loops || slices.ContainsFunc(own, func(target string) bool { return strings.HasPrefix(target, "socket:") }) {
		for _, s := range ins.view.IPSockets(p.PID) {
			if s.Unanswered && (loops || slices.Contains(own, s.Name)) {
				saw(s.Remote.String(), waitfor.Silent, "")
			}
		}
	}
	if time.Since(l.triedAt) > synSentFor {
		return nil
	}
	edge := waitfor.Edge{To: waitfor.Key{Kind: waitfor.Peer, ID: cmp.Or(l.peer.Name, node.Owner.UID) + " " + string(l.peer.State)}, Verb: waitfor.Tries, Proof: waitfor.Kernel}
	// The counters are those of all the pod's containers, and do not tell a query for DNS from other datagrams.
	if l.peer.State == waitfor.Unresolved || l.peer.State == waitfor.Refusing && ins.node.Runtime.Pods[node.Owner.UID].Running() > 1 {
		edge.Proof = waitfor.Guess
	}
	ins.parties.Known(edge.To, l.peer)
	return []waitfor.Edge{edge}
}

package host

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// A descriptor is one of a process's open files.
type descriptor struct {
	of key
	fd int
}

func (ins *inspection) openFile(ctx context.Context, d descriptor) proc.OpenFile {
	file, _ := ins.openFiles.Do(ctx, ins.pool, d, func() proc.OpenFile { return ins.view.OpenFile(d.of.pid, d.fd) })
	return file
}

// holdersOf returns the processes that have a file, pipe or socket open and whose descriptor fits. A file goes by the last
// element of its path, as the rest differs among containers. The oldest come first, since a descriptor goes to each child and
// the parent waits for those. PID 1 counts only alone: it keeps a copy of each socket that it activates.
func (ins *inspection) holdersOf(ctx context.Context, target string, fits func(proc.OpenFile) bool) (keys []waitfor.Key) {
	target = path.Base(target)
	search := func() (holders []*process) {
		index, _ := ins.holders.Latest()
		for _, d := range index[target] {
			if p := ins.table[d.of.pid]; p != nil && !slices.Contains(holders, p) && path.Base(ins.view.Descriptor(p.PID, d.fd)) == target && fits(ins.openFile(ctx, d)) {
				holders = append(holders, p)
			}
		}
		return holders
	}
	// Reading every descriptor on the node is the costly part, so an earlier index serves for as long as it has an answer.
	holders := search()
	if _, read := ins.holders.Latest(); len(holders) == 0 && read.Before(ins.began) {
		ins.indexDescriptors()
		ins.holders.Wait(ctx)
		holders = search()
	}
	if slices.SortFunc(holders, byAge); len(holders) > 1 && holders[0].PID == 1 {
		holders = holders[1:]
	}
	for _, p := range holders[:min(len(holders), maxEdges)] {
		keys = append(keys, ins.party(p))
	}
	return keys
}

func (ins *inspection) indexDescriptors() {
	var all []key
	for _, p := range ins.table {
		if !p.Kernel {
			all = append(all, p.key())
		}
	}
	ins.holders.Start(nil, func() map[string][]descriptor {
		index := map[string][]descriptor{}
		for _, k := range all {
			for fd, target := range ins.view.Descriptors(k.pid, maxDaemonDescriptors) {
				index[path.Base(target)] = append(index[path.Base(target)], descriptor{k, fd})
			}
		}
		return index
	})
}

// queuedLock is the lock for which a thread is queued on one of its process's descriptors.
func (ins *inspection) queuedLock(ctx context.Context, d descriptor) waitfor.Key {
	id := ins.openFile(ctx, d).ID
	if id.Inode == 0 {
		id = ins.view.Locks().Queued[d.of.pid]
	}
	name := ins.view.Descriptor(d.of.pid, d.fd)
	return ins.lock(id, name, ins.lockHolders(ctx, id, name, d.of))
}

// polledLocks finds the files that a sleeping process has open, and that another has locked.
func (ins *inspection) polledLocks(ctx context.Context, p *process) []waitfor.Key {
	fds := ins.descriptors(ctx, p, maxOwnDescriptors)
	for _, fd := range slices.Sorted(maps.Keys(fds)) {
		if fd <= 2 || !path.IsAbs(fds[fd]) || strings.HasPrefix(fds[fd], "/dev/") || p.seen.threads[0].Sleeps < 3 {
			continue
		}
		if own := ins.openFile(ctx, descriptor{p.key(), fd}); !own.Locked && ins.view.Locks().Locked[own.ID] {
			if holders := ins.lockHolders(ctx, own.ID, fds[fd], p.key()); len(holders) > 0 {
				return []waitfor.Key{ins.lock(own.ID, fds[fd], holders)}
			}
		}
	}
	return nil
}

// lockHolders leaves out the waiter, which may hold another range of the same file.
func (ins *inspection) lockHolders(ctx context.Context, id proc.FileID, name string, waiter key) []waitfor.Key {
	holders := ins.holdersOf(ctx, name, func(f proc.OpenFile) bool { return f.Locked && f.ID == id })
	holders = slices.DeleteFunc(holders, func(k waitfor.Key) bool { return k == waiter.party() })
	return holders[:min(len(holders), 1)]
}

func (ins *inspection) lock(id proc.FileID, name string, holders []waitfor.Key) waitfor.Key {
	key := waitfor.Key{Kind: waitfor.Lock, ID: fmt.Sprint(id, path.Base(name))}
	return ins.parties.Known(key, waitfor.Node{Name: safetext.Message(name)}, proven(waitfor.HeldBy, holders...)...)
}

// pipe leads from a thread that reads a pipe to its writers, and from one that writes to its readers.
func (ins *inspection) pipe(ctx context.Context, d descriptor, writes bool) waitfor.Key {
	name, id := ins.view.Descriptor(d.of.pid, d.fd), ins.openFile(ctx, d).ID
	others := ins.holdersOf(ctx, name, func(f proc.OpenFile) bool { return f.ID == id && (writes && f.Reads || !writes && f.Writes) })
	others = slices.DeleteFunc(others, func(k waitfor.Key) bool { return k == d.of.party() })
	return ins.parties.Known(waitfor.Key{Kind: waitfor.Pipe, ID: fmt.Sprint(id, path.Base(name), writes)}, waitfor.Node{Name: safetext.Message(name)}, proven(waitfor.HeldBy, others...)...)
}

// mountOf adds the filesystem from which a thread does not wake, if there is one, and the daemon that serves it.
func (ins *inspection) mountOf(ctx context.Context, t evidence.Thread) (keys []waitfor.Key) {
	for _, v := range t.BlockedOn() {
		if minor, anonymous := strings.CutPrefix(v.Key.ID, "0:"); v.Node.Detail == "FUSE" && anonymous && ins.parties[v.Key] == nil {
			v.Edges = proven(waitfor.ServedBy, ins.holdersOf(ctx, "/dev/fuse", func(f proc.OpenFile) bool { return f.FUSE == minor })...)
		}
		keys = append(keys, ins.parties.Known(v.Key, v.Node, v.Edges...))
	}
	return keys[:min(len(keys), 1)]
}

// idleConnections guesses at what a process waits for in an event loop, which does not show that: the connections that
// it opened last. Its standard streams, which may lead to the journal, were inherited and are left out.
func (ins *inspection) idleConnections(ctx context.Context, p *process, seen evidence.Process) (edges []waitfor.Edge) {
	if ins.age(p) < settledAfter || seen.Pauses() || slices.ContainsFunc(seen.Threads, func(t evidence.Thread) bool { return t.State == 'D' }) {
		return nil
	}
	fds := ins.descriptors(ctx, p, maxOwnDescriptors)
	for _, fd := range slices.Backward(slices.Sorted(maps.Keys(fds))) {
		if fd > 2 && len(edges) < maxEdges {
			for _, k := range ins.connections(ctx, p, fds[fd]) {
				edges = append(edges, waitfor.Edge{To: k, Verb: waitfor.WaitsFor, Proof: waitfor.Guess})
			}
		}
	}
	return edges
}

// connections returns the far end of one of a process's sockets, unless the process is its server.
func (ins *inspection) connections(ctx context.Context, p *process, socket string) []waitfor.Key {
	if !strings.HasPrefix(socket, "socket:") || ctx.Err() != nil {
		return nil
	}
	if peer, ok := ins.view.PeersOf(p.PID)[socket]; ok {
		return []waitfor.Key{ins.socket(peer)}
	}
	all := ins.view.IPSockets(p.PID)
	i := slices.IndexFunc(all, func(s proc.IPSocket) bool { return s.Name == socket })
	if i < 0 || slices.ContainsFunc(all, func(s proc.IPSocket) bool { return s.Listens && s.Local.Port() == all[i].Local.Port() }) {
		return nil
	}
	return []waitfor.Key{ins.farEnd(ctx, all[i], p, ins.podAt(all[i].Remote.Addr()))}
}

// connectionTo finds the daemon's connection to HOST:PORT. Where the host is a name, or none, it goes by the port alone.
func (ins *inspection) connectionTo(ctx context.Context, daemon *process, address, uid string) (edges []waitfor.Edge) {
	host, port, _ := net.SplitHostPort(address)
	own := ins.targets(ctx, daemon, maxDaemonDescriptors)
	var found []proc.IPSocket
	for _, s := range ins.view.IPSockets(daemon.PID) {
		if strconv.Itoa(int(s.Remote.Port())) == port && (net.ParseIP(host) == nil || s.Remote.Addr().String() == host) && slices.Contains(own, s.Name) {
			found = append(found, s)
		}
	}
	for _, s := range found {
		end := ins.farEnd(ctx, s, daemon, uid)
		// A connection that ends in the pod is the pod's. Any other is taken only if there is no choice.
		if _, inPod := ins.serverOf(s, ins.processIn(ctx, uid)); inPod && daemon == ins.kubelet {
			return proven(waitfor.WaitsFor, end)
		} else if !slices.ContainsFunc(found, func(o proc.IPSocket) bool { return o.Remote != s.Remote }) {
			edges = []waitfor.Edge{{To: end, Verb: waitfor.WaitsFor, Proof: waitfor.Guess}}
		}
	}
	return edges
}

// podAt returns the UID of the pod that has an address to itself, if there is one.
func (ins *inspection) podAt(address netip.Addr) string {
	for uid, pod := range ins.node.Pods {
		if pod.API.Status.PodIP == address.String() && !pod.API.Spec.HostNetwork && !evidence.Finished(pod.API) {
			return uid
		}
	}
	return ""
}

// farEnd looks for the server of a connection beside its client, on the host and in one pod. Any other is elsewhere.
func (ins *inspection) farEnd(ctx context.Context, s proc.IPSocket, client *process, uid string) waitfor.Key {
	if s.Unanswered {
		return ins.peer(s.Remote.String(), waitfor.Silent)
	}
	for _, p := range []*process{client, ins.runtime, ins.processIn(ctx, uid)} {
		if peer, ok := ins.serverOf(s, p); ok {
			return ins.socket(peer)
		}
	}
	return ins.peer(s.Remote.String(), "")
}

// serverOf finds the other end of a connection in the network namespace of a process, which may be nil.
func (ins *inspection) serverOf(client proc.IPSocket, beside *process) (peer proc.Peer, found bool) {
	if beside == nil {
		return peer, false
	}
	listener := ""
	for _, s := range ins.view.IPSockets(beside.PID) {
		if s.Local == client.Remote && s.Remote == client.Local {
			peer, found = proc.Peer{Address: client.Remote.String(), Socket: s.Name, Unaccepted: s.Name == proc.Unaccepted}, true
		} else if s.Listens && s.Local.Port() == client.Remote.Port() {
			listener = s.Name
		}
	}
	if peer.Unaccepted {
		peer.Socket = listener
	}
	return peer, found
}

// processIn returns a process in the pod's network namespace; nil if it has none.
func (ins *inspection) processIn(ctx context.Context, uid string) *process {
	for _, r := range ins.roots[uid] {
		for _, p := range append([]*process{r.process}, r.children...) {
			if id := ins.identify(ctx, p); id != nil && id.container != "" && !p.Dead() {
				return p
			}
		}
	}
	return nil
}

// socket is a connection that leads to a process on the node.
func (ins *inspection) socket(peer proc.Peer) waitfor.Key {
	return ins.parties.Add(waitfor.Key{Kind: waitfor.Socket, ID: cmp.Or(peer.Socket, peer.Address)}, func(ctx context.Context) (node waitfor.Node, _ []waitfor.Edge) {
		if node.Name = safetext.Message(peer.Address); peer.Unaccepted {
			node.Detail = "it is not accepted yet"
		}
		if peer.Socket == "" {
			return node, nil
		}
		// The oldest is the server. The others have inherited the connection, and its own waits say whether they matter.
		holders := ins.holdersOf(ctx, peer.Socket, func(proc.OpenFile) bool { return true })
		return node, proven(waitfor.ServedBy, holders[:min(len(holders), 1)]...)
	})
}

func (ins *inspection) peer(address string, state waitfor.State) waitfor.Key {
	return ins.parties.Known(waitfor.Key{Kind: waitfor.Peer, ID: address + " " + string(state)}, waitfor.Node{Name: address, State: state})
}

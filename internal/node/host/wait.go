package host

import (
	"context"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// waitOf finds the lock or the connection that a CNI plugin, an OCI runtime or a descendant of one waits for.
func (ins *inspection) waitOf(ctx context.Context, p *process) evidence.Wait {
	threads := p.seen.threads
	asleepIn := func(functions ...string) bool {
		return slices.ContainsFunc(threads, func(t thread) bool { return t.in(functions...) })
	}
	if len(threads) == 0 || ins.age(p) < settledAfter || slices.ContainsFunc(p.children, func(c *process) bool { return !c.Dead() }) {
		return evidence.Wait{}
	}
	fds := ins.descriptors(ctx, p, maxOwnDescriptors)
	queued := asleepIn("locks_lock_inode_wait", "flock_lock_inode", "posix_lock_inode", "fcntl_setlk", "do_lock_file_wait")
	// Older iptables does not queue for its lock, but sleeps between tries.
	if queued || asleepIn("hrtimer_nanosleep", "do_select") {
		if wait, ok := ins.lockWait(ctx, p, fds); ok {
			return wait
		}
	}
	switch {
	case queued:
		return evidence.Wait{Kind: evidence.ForLock}
	case len(threads)+p.seen.idle == 1 && asleepIn("hrtimer_nanosleep"):
		return evidence.Wait{}
	case slices.ContainsFunc(threads, func(t thread) bool { return t.State == 'D' }):
		return evidence.Wait{} // it is held in the kernel, whatever it has open
	}
	return ins.socketWait(ctx, p, fds)
}

// lockWait finds a file that the process has open, and that another process has locked.
func (ins *inspection) lockWait(ctx context.Context, p *process, fds map[int]string) (evidence.Wait, bool) {
	files := maps.Clone(fds)
	maps.DeleteFunc(files, func(_ int, target string) bool { return !path.IsAbs(target) || strings.HasPrefix(target, "/dev/") })
	if len(files) == 0 {
		return evidence.Wait{}, false
	}
	if ins.locks == nil {
		ins.locks, _ = ins.lockTables.Do(ctx, struct{}{}, ins.view.Locks)
	}
	view, pid, locks, mounts, threads := ins.view, p.PID, ins.locks, ins.mounts(ctx), p.seen.threads
	found, _ := ins.lockSearches.Do(ctx, p.key(), func() lockedFile {
		for _, fd := range slices.Sorted(maps.Keys(files)) {
			id, holds := view.OpenFile(pid, fd, mounts)
			if lock, ok := locks[id]; ok && !holds && lock.Holder != pid {
				return lockedFile{files[fd], lock}
			}
		}
		// Older kernels do not identify an open file, and a holder in another PID namespace hides the lock.
		for _, t := range threads {
			if t.in("locks_lock_inode_wait", "flock_lock_inode", "fcntl_setlk") {
				file := lockedFile{path: view.File(pid, t.Call)}
				for _, lock := range locks {
					if slices.Contains(lock.Waiters, pid) {
						file.Lock = lock
					}
				}
				return file
			}
		}
		return lockedFile{}
	})
	others := len(found.Waiters)
	if slices.Contains(found.Waiters, pid) {
		others--
	}
	wait := evidence.Wait{Kind: evidence.ForLock, On: safetext.Message(found.path), By: ins.ref(ctx, found.Holder), Others: others}
	return wait, found.path != ""
}

type lockedFile struct {
	path string
	proc.Lock
}

// socketWait takes the connection that the process opened last. Its standard streams, which may lead to the journal,
// were inherited and are left out.
func (ins *inspection) socketWait(ctx context.Context, p *process, fds map[int]string) evidence.Wait {
	for _, fd := range slices.Backward(slices.Sorted(maps.Keys(fds))) {
		if fd <= 2 || !strings.HasPrefix(fds[fd], "socket:") {
			continue
		}
		if peer, ok := ins.peersOf(ctx, p)[fds[fd]]; ok {
			return evidence.Wait{Kind: evidence.ForSocket, On: safetext.Message(peer.Address), By: ins.ownerOf(ctx, p, peer)}
		}
	}
	return evidence.Wait{}
}

// peersOf is the connections in a process's network namespace, read at most once in an inspection. A plugin that runs
// in a pod often has its own.
func (ins *inspection) peersOf(ctx context.Context, p *process) map[string]proc.Peer {
	view, pid := ins.view, p.PID
	network := view.Link(pid, "ns/net")
	peers, known := ins.peers[network]
	if !known {
		read := view.Peers
		if network != view.Link(os.Getpid(), "ns/net") {
			read = func() map[string]proc.Peer { return view.TCPPeers(pid) }
		}
		peers, _ = ins.peerTables.Do(ctx, network, read)
		ins.peers[network] = peers
	}
	return peers
}

// ownerOf searches every process's descriptors for a socket, once for each client, starting with the last owner found.
func (ins *inspection) ownerOf(ctx context.Context, client *process, peer proc.Peer) evidence.ProcessRef {
	if peer.Socket == "" {
		return evidence.ProcessRef{}
	}
	if client.peer.socket == peer.Socket {
		return client.peer.owner
	}
	// PID 1 comes last, as it holds a copy of each socket that it activates.
	view, pids := ins.view, slices.Sorted(maps.Keys(ins.table))
	slices.Reverse(pids)
	pids = slices.Insert(pids, 0, ins.lastOwner)
	if pid, ok := ins.ownerSearches.Do(ctx, peer.Address, func() int {
		for pid := range view.Holders(pids, maxDaemonDescriptors, func(target string) bool { return target == peer.Socket }) {
			return pid
		}
		return 0
	}); ok {
		ins.lastOwner, client.peer.socket, client.peer.owner = pid, peer.Socket, ins.ref(ctx, pid)
	}
	return client.peer.owner
}

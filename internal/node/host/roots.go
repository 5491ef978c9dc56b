package host

import (
	"context"
	"maps"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// The functions in this file find the parties from which waits are followed.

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

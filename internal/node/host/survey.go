package host

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// root is the top of a tree of processes that work for one pod.
type root struct {
	*process
	role   evidence.Role
	orphan bool
}

// member is a process with its place in a pod's trees.
type member struct {
	*process
	evidence evidence.Process
}

// survey sorts the node's processes into pods, from the top down. It does not look below the top of a pod's tree:
// what is there belongs to that pod, whatever it claims to be. It reports false if time ran out.
func (ins *inspection) survey(ctx context.Context, owners map[string]string) bool {
	ins.owners = owners
	// OCI runtime commands and container processes with no shim above them are placed last, as only a shim may know
	// which pod their container belongs to.
	type unplaced struct {
		root
		id string
	}
	var later []unplaced
	ins.roots = map[string][]root{}
	visit := func(p *process) bool {
		if p.Kernel || p.Dead() || ctx.Err() != nil {
			return false
		}
		id := ins.identify(ctx, p)
		ofRuntime := ins.runtime != nil && p.Parent == ins.runtime.PID
		switch {
		case id == nil || p == ins.runtime || p == ins.kubelet:
			return true
		case id.container != "":
			later = append(later, unplaced{root{process: p, role: evidence.InContainer}, id.container})
		case id.shimID != "":
			ins.owners[id.shimID] = cmp.Or(ins.owners[id.shimID], id.shimPod)
			ins.place(ins.owners[id.shimID], root{process: p, role: evidence.AsShim})
		case id.cniVerb != "" && (ofRuntime || ins.holdsUpRuntime(ctx, p)):
			ins.place(id.cniPod, root{process: p, role: evidence.AsCNIPlugin, orphan: !ofRuntime})
		case id.ociVerb != "" && ofRuntime:
			later = append(later, unplaced{root{process: p, role: evidence.AsOCIRuntime}, id.ociID})
		case id.volumePod != "" && ins.kubelet != nil && p.Parent == ins.kubelet.PID:
			ins.place(id.volumePod, root{process: p, role: evidence.AsMounter})
		default:
			return true
		}
		return false
	}
	var tops []*process
	for _, p := range ins.table {
		if parent := ins.table[p.Parent]; parent == nil || parent.Start > p.Start {
			tops = append(tops, p)
		}
	}
	slices.SortFunc(tops, byAge)
	for _, p := range tops {
		p.descendants(visit)
	}
	for _, u := range later {
		ins.place(ins.owners[u.id], u.root)
	}
	return ctx.Err() == nil
}

func (ins *inspection) place(pod string, r root) {
	if pod != "" {
		ins.roots[pod] = append(ins.roots[pod], r)
	}
}

// holdsUpRuntime tells the orphan of a CNI plugin, whose output the runtime is still reading, from a daemon that a
// plugin started on purpose.
func (ins *inspection) holdsUpRuntime(ctx context.Context, p *process) bool {
	if ins.runtime == nil {
		return false
	}
	runtime := ins.descriptors(ctx, ins.runtime, maxDaemonDescriptors)
	for fd, target := range ins.descriptors(ctx, p, maxOwnDescriptors) {
		// A pipe under the same number in both was merely inherited, as were the runtime's own standard streams.
		if !strings.HasPrefix(target, "pipe:") || runtime[fd] == target {
			continue
		}
		for own, pipe := range runtime {
			if own > 2 && pipe == target {
				return true
			}
		}
	}
	return false
}

// members lists a pod's processes, each followed by its descendants. Past maxProcesses it takes only those that are
// in trouble, and past twice that, none.
func (ins *inspection) members(ctx context.Context, pod string) (list []member, omitted int) {
	hasMain := map[string]bool{}
	var add func(p *process, as evidence.Process)
	add = func(p *process, as evidence.Process) {
		if as.Role == evidence.InContainer && as.Head {
			// Children come oldest first, and a hook or a probe is younger than the container.
			as.Main, hasMain[as.ContainerID] = !hasMain[as.ContainerID], true
		}
		if as.Role == evidence.AsCNIPlugin && p.plugin == "" {
			p.plugin = as.Plugin
		}
		notable := as.Head || p.State == 'D' || p.Exiting
		if len(list) >= 2*maxProcesses || len(list) >= maxProcesses && !notable {
			omitted++
		} else {
			list = append(list, member{p, as})
			as.Depth++
		}
		for _, child := range p.children {
			if !child.Dead() {
				add(child, ins.roleBelow(ctx, p, as, child))
			}
		}
	}
	for _, r := range ins.roots[pod] {
		as := evidence.Process{Role: r.role, Head: true, Orphan: r.orphan}
		switch id := r.id; r.role {
		case evidence.AsCNIPlugin:
			if as.Verb, as.Plugin = id.cniVerb, id.name; r.orphan {
				as.Plugin = r.plugin
			}
		case evidence.AsOCIRuntime:
			as.Verb, as.ContainerID = id.ociVerb, id.ociID
		case evidence.InContainer:
			as.ContainerID = id.container
		default:
		}
		add(r.process, as)
	}
	return list, omitted
}

// roleBelow is the role of a child. It differs from the parent's only directly below a shim.
func (ins *inspection) roleBelow(ctx context.Context, parent *process, as evidence.Process, child *process) evidence.Process {
	as.Head, as.Orphan, as.Strayed = false, false, false
	if as.Role != evidence.AsShim {
		return as
	}
	underRunc := parent.id != nil && strings.HasPrefix(parent.id.name, "containerd-shim-runc")
	switch id := ins.identify(ctx, child); {
	case id == nil:
	case id.container != "" || child.Exiting && !id.trusted:
		as.Role, as.Head, as.ContainerID = evidence.InContainer, true, cmp.Or(id.container, parent.question.taskOf(child.PID))
	case id.ociVerb != "":
		as.Role, as.Head, as.Verb, as.ContainerID = evidence.AsOCIRuntime, true, id.ociVerb, id.ociID
	case underRunc && id.settled && !id.trusted && parent.question.taskOf(child.PID) != "":
		as.Role, as.Head, as.Strayed, as.ContainerID = evidence.InContainer, true, true, parent.question.taskOf(child.PID)
	case id.trusted && id.shimID == "" && underRunc:
		// Other shims have helpers that last as long as the pod, such as a virtual machine.
		as.Role, as.Head = evidence.AsOCIRuntime, true
	}
	return as
}

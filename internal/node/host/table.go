package host

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// process is an entry of the table, which lasts as long as the process does.
type process struct {
	proc.Stat
	read     time.Time
	children []*process // oldest first

	id *identity
	// plugin is the CNI plugin that it was seen to descend from, which /proc forgets once it is an orphan.
	plugin string

	// What was last seen of its threads, and since when each state has lasted.
	seen                   threadScan
	stopped, frozen, dying time.Time
	loop                   loop
	// question is asked only of a shim.
	question question
}

// key tells a process from a later one with the same PID.
type key struct {
	pid   int
	start time.Duration
}

func (p *process) key() key { return key{p.PID, p.Start} }

func (k key) party() waitfor.Key {
	return waitfor.Key{Kind: waitfor.Process, ID: strconv.Itoa(k.pid), Start: uint64(k.start)}
}

// scan brings the table up to date with the view. If time runs out, the next goes on with the entries that this one did not reach.
func (ins *inspection) scan(ctx context.Context) {
	pids, unread := ins.view.PIDs(), &process{}
	table := make(map[int]*process, len(pids))
	for _, pid := range pids {
		if p := ins.table[pid]; p != nil {
			table[pid], p.children = p, nil
		}
	}
	ins.table = table
	lastRead := func(pid int) time.Time { return cmp.Or(table[pid], unread).read }
	slices.SortStableFunc(pids, func(a, b int) int { return lastRead(a).Compare(lastRead(b)) })
	for _, pid := range pids {
		if ctx.Err() != nil {
			break
		}
		ins.refresh(ctx, pid)
	}

	for _, p := range slices.SortedFunc(maps.Values(table), byAge) {
		// The test of age keeps a reused PID from closing a loop.
		if parent := table[p.Parent]; parent != nil && parent != p && parent.Start <= p.Start {
			parent.children = append(parent.children, p)
		}
	}
}

func byAge(a, b *process) int {
	return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID))
}

// refresh reads one entry anew, and returns nil if the process is gone. A read that blocks leaves the entry as it was.
func (ins *inspection) refresh(ctx context.Context, pid int) *process {
	p := ins.table[pid]
	stat, ok := ins.stats.Do(ctx, ins.statPool, pid, func() proc.Stat {
		stat, _ := ins.view.Stat(pid)
		return stat
	})
	switch {
	case !ok:
		return p
	case stat.PID == 0:
		delete(ins.table, pid)
		return nil
	case p == nil || p.Start != stat.Start:
		p = &process{}
		ins.table[pid] = p
	}
	p.Stat, p.read = stat, time.Now()
	return p
}

// descendants calls visit for p and all below it, parents first. visit returns false to leave a process's children out.
func (p *process) descendants(visit func(*process) bool) {
	if visit(p) {
		for _, child := range p.children {
			child.descendants(visit)
		}
	}
}

var runtimeNames = []string{"containerd", "crio", "cri-dockerd"}

// findRuntime keeps ins.runtime on the process behind the runtime's socket, and ins.scope on where that process runs.
// While the runtime is down, its scope stays what it was, or is taken to be that of PID 1.
func (ins *inspection) findRuntime(ctx context.Context) {
	if ins.runtime != nil && ins.table[ins.runtime.PID] == ins.runtime && !ins.runtime.Dead() {
		return
	}
	listener, _ := socket.Listener(ctx, ins.node.Runtime.Socket) // zero while the runtime is down
	ins.runtime = ins.table[listener]
	// Behind socket activation or another proxy, the listener is not the runtime.
	if ins.runtime != nil && !slices.Contains(runtimeNames, ins.runtime.Comm) {
		if named := ins.namedRuntime(ctx, ins.runtime.PID); named != nil || ins.runtime.PID == 1 {
			ins.runtime = named
		}
	}
	pid := 1
	if ins.runtime != nil {
		pid = ins.runtime.PID
	} else if ins.scope.mounts != "" {
		return
	}
	home, ok := ins.scopeOf(ctx, pid)
	if !ok {
		ins.runtime = nil
	} else if !home.same(ins.scope) {
		ins.scope = home
		for _, p := range ins.table {
			p.id = nil
		}
	}
}

// namedRuntime finds the oldest process with a runtime's name in the same scope as another.
func (ins *inspection) namedRuntime(ctx context.Context, beside int) *process {
	home, _ := ins.scopeOf(ctx, beside)
	var found *process
	for _, p := range ins.table {
		if slices.Contains(runtimeNames, p.Comm) && (found == nil || byAge(p, found) < 0) {
			if there, ok := ins.scopeOf(ctx, p.PID); ok && there.same(home) {
				found = p
			}
		}
	}
	return found
}

func (ins *inspection) scopeOf(ctx context.Context, pid int) (scope, bool) {
	home, _ := ins.scopes.Do(ctx, ins.pool, pid, func() scope { return readScope(ins.view, pid) })
	return home, home.mounts != ""
}

func (t scope) same(o scope) bool {
	return t.mounts == o.mounts && t.uid == o.uid && slices.Equal(t.outer, o.outer)
}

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
	hasMain, forExec := map[string]bool{}, false
	var add func(p *process, as evidence.Process)
	add = func(p *process, as evidence.Process) {
		if as.Role == evidence.InContainer && as.Head && !forExec {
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
		forExec = r.id.forExec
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

// execOutput lists the pipes that the shims of a pod in a hook have open, less those of each container's main process.
func (ins *inspection) execOutput(ctx context.Context, uid string, members []member) map[string]bool {
	if !slices.ContainsFunc(ins.steps, func(s evidence.Snapshot) bool {
		return s.Pod.UID == uid && (s.Step == step.PostStartHook || s.Step == step.PreStopHook)
	}) {
		return nil
	}
	pipes := map[string]bool{}
	for _, r := range ins.roots[uid] {
		if r.role == evidence.AsShim {
			for _, target := range ins.descriptors(ctx, r.process, maxDaemonDescriptors) {
				pipes[target] = strings.HasPrefix(target, "pipe:")
			}
		}
	}
	for _, m := range members {
		if m.evidence.Head && m.evidence.Main {
			for _, target := range ins.descriptors(ctx, m.process, maxOwnDescriptors) {
				delete(pipes, target)
			}
		}
	}
	return pipes
}

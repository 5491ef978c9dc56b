// Package host gathers what /proc, the shims and systemd show of stuck pods. It only reads, and never waits for a read
// that blocks.
package host

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

const (
	maxProcesses         = 48 // of one pod
	maxThreads           = 1024
	maxDaemonThreads     = 10_000 // where Go ends a program
	maxOwnDescriptors    = 64
	maxDaemonDescriptors = 50_000

	// forgetAfter is for how long evidence stands when later inspections do not get round to its pod.
	forgetAfter = 25 * time.Second
	// batch is how many pods' shims are asked at once.
	batch = 32
)

// A Collector inspects the node. Most evidence is a state that lasts from one inspection to the next, so keep one Collector
// for all of them. Only BlockedSince is safe for concurrent use.
type Collector struct {
	// lifetime ends the questions that shims leave unanswered.
	lifetime context.Context
	boot     time.Time

	table       map[int]*process
	runtime     *process // nil if it was not found
	scope       scope
	hierarchies proc.Hierarchies
	walks       map[string]*walk
	// findings has the latest evidence by pod UID.
	findings map[string]evidence.Host

	// Reads that block for one reason must not starve the others, nor what a pod does to itself those of the node.
	statPool, identityPool, threadPool, containedPool, pool *try.Pool

	stats            try.Keyed[int, proc.Stat]
	identities       try.Keyed[key, *identity]
	threadScans      try.Keyed[key, threadScan]
	descriptorTables try.Keyed[key, map[int]string]
	openFiles        try.Keyed[descriptor, proc.OpenFile]
	endpoints        try.Keyed[key, endpoint]
	samples          try.Keyed[key, []string]
	scopes           try.Keyed[int, scope]
	mountTables      try.Keyed[int, proc.Mounts]
	deviceTables     try.Keyed[string, map[string]string]
	spools           try.Keyed[key, []evidence.Pull]
	births           try.Keyed[string, time.Time]
	// holders has each descriptor on the node, by the last element of what it refers to.
	holders try.One[map[string][]descriptor]
}

// inspection is the state of one Gather. It keeps the results that several pods need, so that
// each is waited for only once.
type inspection struct {
	*Collector
	view      *proc.View
	began     time.Time
	node      *evidence.Node
	steps     []evidence.Snapshot
	isSubject map[string]bool
	kubelet   *process // nil if it was not found

	owners  map[string]string // pod UIDs by sandbox and container ID
	roots   map[string][]root // by pod UID
	blocked blockedIndex

	parties   waitfor.Lazy
	open      map[*process]map[int]string
	suspended map[string]string
}

// New returns a Collector for the node that it runs on. The questions that shims leave unanswered last until ctx ends.
func New(ctx context.Context) *Collector {
	return &Collector{
		lifetime: ctx, table: map[int]*process{}, walks: map[string]*walk{}, findings: map[string]evidence.Host{},

		statPool: try.NewPool(32), identityPool: try.NewPool(32), threadPool: try.NewPool(32), containedPool: try.NewPool(16), pool: try.NewPool(16),
	}
}

// MaxTime is the longest that Gather should be given, on a node so slow that it would otherwise reach no pod.
func (*Collector) MaxTime() time.Duration { return 4 * time.Second }

// BlockedSince returns when the oldest outstanding read of /proc began; zero if there is none.
func (co *Collector) BlockedSince() time.Time {
	return try.Oldest(co.statPool, co.identityPool, co.threadPool, co.containedPool, co.pool, &co.holders)
}

// Gather finds Node.Host and each step's Host, which callers must not change. When ctx ends it returns at once; the
// pods that it did not reach keep their earlier evidence of processes that still exist, and come first the next time.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	ins := &inspection{
		Collector: co, view: view, began: time.Now(), node: in.Node, steps: in.Steps,
		isSubject: map[string]bool{}, open: map[*process]map[int]string{}, parties: waitfor.Lazy{},
	}
	for _, s := range in.Steps {
		if !s.SkipCostlyCollectors {
			ins.isSubject[s.Pod.UID] = true
		}
	}
	seen := ins.inspectNode(ctx)
	seen.Spools = ins.readSpools(ctx)
	ins.blocked = indexBlocked(seen.Runtime, seen.Kubelet)
	plugins, roots := slices.Clone(in.Node.Plugins), ins.blockedThreads(seen)
	if len(ins.isSubject) > 0 && ins.survey(ctx, in.Node.Runtime.Owners(in.Steps...)) {
		ins.sampleWalks(ctx)
		ins.inspectPods(ctx)
		roots = slices.Concat(roots, ins.inspectPlugins(ctx, plugins), ins.unreadyAgents())
	}
	seen.Waits = waitfor.Walk(ctx, ins.parties, roots, 2*maxParties)
	ins.forget()

	hosts := make([]evidence.Host, len(in.Steps))
	for i, s := range ins.steps {
		switch {
		case s.Pod.UID != "":
			hosts[i] = co.findings[s.Pod.UID]
			hosts[i].Blocked, hosts[i].Walk = ins.blocked.of(s.Subject, in.Node.Runtime.Pods[s.Pod.UID]), ins.walkOf(s.Subject)
		case s.AsksEveryShim():
			hosts[i].Shims = ins.silentShims()
		}
	}
	for _, name := range slices.Compact(slices.Sorted(maps.Values(ins.suspended))) {
		seen.Suspended = append(seen.Suspended, safetext.Name(name))
	}
	if seen.Blind != "" {
		err = errors.New(seen.Blind)
	}
	return func(to *evidence.Inspection) {
		to.Node.Host, to.Node.Plugins = seen, plugins
		for i := range hosts {
			to.Steps[i].Host = hosts[i]
		}
	}, err
}

// forget takes from the evidence of earlier inspections what is too old, and the processes that have ended since.
func (ins *inspection) forget() {
	if index, read := ins.holders.Latest(); time.Since(read) > forgetAfter {
		clear(index)
	}
	for uid, f := range ins.findings {
		switch {
		case time.Since(f.At) > forgetAfter:
			delete(ins.findings, uid)
		case f.At.Before(ins.began):
			f.Processes = ins.surviving(f.Processes)
			f.Waits = slices.DeleteFunc(slices.Clone(f.Waits), func(v waitfor.Vertex) bool { return v.Node.PID != 0 && ins.table[v.Node.PID] == nil })
			f.Shims = slices.DeleteFunc(slices.Clone(f.Shims), func(s evidence.Shim) bool { return ins.table[s.Process.PID] == nil })
			ins.findings[uid] = f
		}
	}
}

// surviving leaves out each process that has ended, with its descendants.
func (ins *inspection) surviving(trees []evidence.Process) (kept []evidence.Process) {
	ended := math.MaxInt // the depth of an ancestor that has ended
	for _, p := range trees {
		switch {
		case p.Depth > ended:
		case ins.table[p.PID] == nil:
			ended = p.Depth
		default:
			kept, ended = append(kept, p), math.MaxInt
		}
	}
	return kept
}

func (ins *inspection) inspectNode(ctx context.Context) evidence.NodeHost {
	cutShort := false
	// A node with no stuck pod costs no pass over /proc, once the runtime is known.
	if len(ins.isSubject) > 0 || ins.runtime == nil || ins.refresh(ctx, ins.runtime.PID) != ins.runtime {
		scanning, cancel := halfOf(ctx)
		ins.scan(scanning)
		cutShort = scanning.Err() != nil
		cancel()
	}
	ins.boot = proc.BootTime()
	ins.findRuntime(ctx)
	if ins.hierarchies == (proc.Hierarchies{}) {
		ins.hierarchies = ins.mountsOf(ctx, os.Getpid()).Hierarchies()
	}

	seen := evidence.NodeHost{Kernel: kernelRelease()}
	switch {
	case ins.runtime != nil:
		seen.Runtime = ins.inspect(ctx, ins.runtime, evidence.Process{Role: evidence.AsRuntime})
	case ins.node.Runtime.Down != "":
	case cutShort || ctx.Err() != nil:
		seen.Blind = "the runtime's process was not found in time; the node may be short of CPU"
	default:
		seen.Blind = "the runtime's process cannot be seen: crilens must run as root, in the node's PID namespace"
	}
	if pid := ins.node.Kubelet.PID; pid != 0 {
		if ins.kubelet = ins.refresh(ctx, pid); ins.kubelet != nil {
			seen.Kubelet = ins.inspect(ctx, ins.kubelet, evidence.Process{Role: evidence.AsKubelet})
		}
	}
	if ins.statPool.Full() || ins.identityPool.Full() || ins.threadPool.Full() || ins.containedPool.Full() {
		seen.Blind = "so many reads of /proc are blocked that no more are tried; some evidence is missing or old"
	}
	if some, full, ok := ins.view.IOPressure(); ok {
		seen.Pressure = &evidence.IOPressure{Some: some, Full: full, Runtime: some}
		if ins.runtime != nil && ins.runtime.seen.hasPressure {
			seen.Pressure.Runtime = ins.runtime.seen.pressure
		}
	}
	return seen
}

// inspectPods gathers the evidence about as many pods as there is time for, the oldest evidence first, and
// among those without any, the longest wait.
func (ins *inspection) inspectPods(ctx context.Context) {
	wanted := maps.Clone(ins.isSubject)
	if slices.ContainsFunc(ins.steps, evidence.Snapshot.AsksEveryShim) {
		for uid := range ins.roots {
			wanted[uid] = true
		}
	}
	delete(wanted, "")
	since := map[string]time.Time{}
	for _, s := range ins.steps {
		since[s.Pod.UID] = s.Since
	}
	pods := slices.SortedFunc(maps.Keys(wanted), func(a, b string) int {
		return cmp.Or(ins.findings[a].At.Compare(ins.findings[b].At), since[a].Compare(since[b]))
	})

	// A silent shim is waited for only once: later inspections find its question outstanding, and ask no other.
	for pods := range slices.Chunk(pods, batch) {
		var asked []try.Waiter
		for _, uid := range pods {
			for _, r := range ins.roots[uid] {
				if r.role == evidence.AsShim && ins.askShim(ctx, r.process, ins.tasksOf(uid)) {
					asked = append(asked, &r.question)
				}
			}
		}
		try.WaitAll(ctx, try.Patience, asked...)
		for _, uid := range pods {
			found := ins.inspectPod(ctx, uid)
			if ctx.Err() != nil {
				return
			}
			found.At = time.Now()
			ins.findings[uid] = found
		}
	}
}

// tasksOf lists what to ask a pod's shim about: nothing, if the pod only takes part in a call for the whole node.
func (ins *inspection) tasksOf(uid string) []string {
	held := ins.held(uid)
	if !ins.isSubject[uid] {
		return nil
	}
	var ids []string
	for _, s := range held.Sandboxes {
		if s.Ready {
			ids = append(ids, s.ID)
		}
	}
	for _, c := range held.Containers {
		if c.State != evidence.Exited {
			ids = append(ids, c.ID)
		}
	}
	return ids
}

func (ins *inspection) inspectPod(ctx context.Context, uid string) evidence.Host {
	var found evidence.Host
	for _, r := range ins.roots[uid] {
		report, asked := r.question.report()
		if r.role != evidence.AsShim || !ins.isSubject[uid] && report.Unanswered == "" {
			continue
		}
		report.Pod, report.Process, report.Runs = ins.held(uid).Pod, ins.inspect(ctx, r.process, evidence.Process{Role: evidence.AsShim}), ins.commandOf(ctx, r.process)
		// conmon cannot be asked, but can be seen to be stopped.
		if asked || report.Process.Halted() {
			found.Shims = append(found.Shims, report)
		}
	}
	if !ins.isSubject[uid] {
		return found
	}
	var members []member
	var roots []waitfor.Key
	members, found.Omitted = ins.members(ctx, uid)
	execOutput := ins.execOutput(ctx, uid, members)
	for _, m := range members {
		p := ins.inspect(ctx, m.process, m.evidence)
		p.HoldsExecOutput = p.Role == evidence.InContainer && len(execOutput) > 0 && slices.ContainsFunc(ins.targets(ctx, m.process, maxOwnDescriptors), func(open string) bool { return execOutput[open] })
		found.Processes = append(found.Processes, p)
		if ins.awaited(uid, p) {
			roots = append(roots, ins.party(m.process))
		}
	}
	for _, shim := range found.Shims {
		if p := ins.table[shim.Process.PID]; p != nil && (shim.Unanswered != "" || shim.Process.Halted()) {
			roots = append(roots, ins.party(p))
		}
	}
	found.Waits = waitfor.Walk(ctx, ins.parties, append(roots, ins.ownConnections(uid)...), maxParties)
	return found
}

// silentShims lists the shims of all pods that have a question outstanding, the longest silent first.
func (ins *inspection) silentShims() []evidence.Shim {
	var silent []evidence.Shim
	for _, f := range ins.findings {
		for _, s := range f.Shims {
			if s.Unanswered != "" && s.Pod.Name != "" {
				silent = append(silent, s)
			}
		}
	}
	slices.SortFunc(silent, func(a, b evidence.Shim) int { return cmp.Compare(b.Silent, a.Silent) })
	return silent
}

// held is what the runtime has of a pod, which may be nothing.
func (ins *inspection) held(uid string) *evidence.RuntimePod {
	return cmp.Or(ins.node.Runtime.Pods[uid], &evidence.RuntimePod{Pod: evidence.PodRef{UID: uid}})
}

func (co *Collector) age(p *process) time.Duration { return time.Since(co.boot.Add(p.Start)) }

func kernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only for a bad pointer.
	return unix.ByteSliceToString(name.Release[:])
}

// halfOf leaves half of the time for what comes after.
func halfOf(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/2)
	}
	return context.WithCancel(ctx)
}

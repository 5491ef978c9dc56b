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
)

const (
	maxProcesses         = 48 // of one pod
	maxThreads           = 1024
	maxDaemonThreads     = 10_000 // where Go ends a program
	maxOwnDescriptors    = 64
	maxDaemonDescriptors = 50_000

	// forgetAfter is for how long evidence stands when later inspections do not get round to its pod.
	forgetAfter = 15 * time.Second
	// batch is how many pods' shims are asked at once.
	batch = 32
)

// A Collector inspects the node. Most evidence is a state that lasts from one inspection to the next, so keep one Collector
// for all of them. Only BlockedSince is safe for concurrent use.
type Collector struct {
	boot time.Time

	table       map[int]*process
	runtime     *process // nil if it was not found
	scope       scope
	hierarchies proc.Hierarchies
	shims       *shims
	walks       map[string]*walk
	lastOwner   int
	// findings has the latest evidence by pod UID.
	findings map[string]evidence.Host

	// Each kind of read has its own limit, so that one kind that blocks does not starve the others.
	stats                *try.Keyed[int, proc.Stat]
	identities           *try.Keyed[key, *identity]
	threadScans          *try.Keyed[key, threadScan]
	containedThreadScans *try.Keyed[key, threadScan]
	descriptorTables     *try.Keyed[key, map[int]string]
	endpoints            *try.Keyed[key, endpoint]
	searches             *try.Keyed[key, int]
	lockSearches         *try.Keyed[key, lockedFile]
	samples              *try.Keyed[key, []string]
	scopes               *try.Keyed[int, scope]
	mountTables          *try.Keyed[int, proc.Mounts]
	ownerSearches        *try.Keyed[string, int]
	births               *try.Keyed[string, time.Time]
	lockTables           *try.Keyed[struct{}, map[proc.FileID]proc.Lock]
	deviceTables         *try.Keyed[struct{}, map[string]string]
	peerTables           *try.Keyed[string, map[string]proc.Peer]
}

// inspection is the state of one Gather. It keeps the results that several pods need, so that
// each is waited for only once.
type inspection struct {
	*Collector
	view      *proc.View
	began     time.Time
	node      *evidence.Node
	subjects  []evidence.Subject
	isSubject map[string]bool
	kubelet   *process // nil if it was not found

	owners  map[string]string // pod UIDs by sandbox and container ID
	roots   map[string][]root // by pod UID
	blocked blockedIndex

	open      map[*process]map[int]string
	locks     map[proc.FileID]proc.Lock
	peers     map[string]map[string]proc.Peer // by network namespace
	suspended map[string]string
}

// New returns a Collector for the node that it runs on. The questions that shims leave unanswered last until ctx ends.
func New(ctx context.Context) *Collector {
	return &Collector{
		table: map[int]*process{}, shims: &shims{ctx, map[key]*question{}}, walks: map[string]*walk{}, findings: map[string]evidence.Host{},

		stats:                try.NewKeyed[int, proc.Stat](32),
		identities:           try.NewKeyed[key, *identity](32),
		threadScans:          try.NewKeyed[key, threadScan](32),
		containedThreadScans: try.NewKeyed[key, threadScan](16),
		descriptorTables:     try.NewKeyed[key, map[int]string](4),
		endpoints:            try.NewKeyed[key, endpoint](2),
		searches:             try.NewKeyed[key, int](2),
		lockSearches:         try.NewKeyed[key, lockedFile](2),
		samples:              try.NewKeyed[key, []string](2),
		scopes:               try.NewKeyed[int, scope](2),
		mountTables:          try.NewKeyed[int, proc.Mounts](2),
		ownerSearches:        try.NewKeyed[string, int](1),
		births:               try.NewKeyed[string, time.Time](1),
		lockTables:           try.NewKeyed[struct{}, map[proc.FileID]proc.Lock](1),
		peerTables:           try.NewKeyed[string, map[string]proc.Peer](2),
		deviceTables:         try.NewKeyed[struct{}, map[string]string](1),
	}
}

// MaxTime is the longest that Gather should be given, on a node so slow that it would otherwise reach no pod.
func (*Collector) MaxTime() time.Duration { return 4 * time.Second }

// BlockedSince returns when the oldest outstanding read of /proc began; zero if there is none.
func (co *Collector) BlockedSince() time.Time {
	return try.Oldest(co.stats, co.identities, co.threadScans, co.containedThreadScans,
		co.descriptorTables, co.endpoints, co.searches, co.lockSearches, co.samples, co.scopes,
		co.mountTables, co.ownerSearches, co.births, co.lockTables, co.peerTables, co.deviceTables)
}

// Gather finds Node.Host and each step's Host, which callers must not change. When ctx ends it returns at once; the
// pods that it did not reach keep their earlier evidence of processes that still exist, and come first the next time.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	ins := &inspection{
		Collector: co, view: view, began: time.Now(), node: in.Node,
		isSubject: map[string]bool{}, open: map[*process]map[int]string{}, peers: map[string]map[string]proc.Peer{},
	}
	for _, s := range in.Steps {
		ins.subjects = append(ins.subjects, s.Subject)
		if !s.SkipCostlyCollectors {
			ins.isSubject[s.Pod.UID] = true
		}
	}
	seen := ins.inspectNode(ctx)
	ins.blocked = indexBlocked(seen.Runtime, seen.Kubelet)
	plugins := in.Node.Plugins
	if len(ins.isSubject) > 0 && ins.survey(ctx, in.Node.Runtime.Owners(in.Steps...)) {
		ins.sampleWalks(ctx)
		ins.inspectPods(ctx)
		plugins = ins.inspectPlugins(ctx)
	}
	ins.forget()
	co.shims.forget(co.table)

	hosts := make([]evidence.Host, len(in.Steps))
	for i, s := range ins.subjects {
		switch {
		case s.Pod.UID != "":
			hosts[i] = co.findings[s.Pod.UID]
			hosts[i].Blocked, hosts[i].Walk = ins.blocked.of(s, in.Node.Runtime.Pods[s.Pod.UID]), ins.walkOf(s)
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
	for uid, f := range ins.findings {
		switch {
		case time.Since(f.At) > forgetAfter:
			delete(ins.findings, uid)
		case f.At.Before(ins.began):
			f.Processes = ins.surviving(f.Processes)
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
	if ins.stats.Full() || ins.identities.Full() || ins.threadScans.Full() || ins.containedThreadScans.Full() {
		seen.Blind = "so many reads of /proc are blocked that no more are tried; some evidence is missing or old"
	}
	seen.CPUPressure = ins.view.CPUPressure()
	if some, full, ok := ins.view.IOPressure(); ok {
		seen.Pressure = &evidence.IOPressure{Some: some, Full: full, Runtime: some}
		if ins.runtime != nil && ins.runtime.seen.hasPressure {
			seen.Pressure.Runtime = ins.runtime.seen.pressure
		}
	}
	return seen
}

// inspectPods gathers the evidence about as many pods as there is time for, the oldest evidence first.
func (ins *inspection) inspectPods(ctx context.Context) {
	wanted := maps.Clone(ins.isSubject)
	if slices.ContainsFunc(ins.subjects, evidence.Subject.AsksEveryShim) {
		for uid := range ins.roots {
			wanted[uid] = true
		}
	}
	delete(wanted, "")
	pods := slices.SortedFunc(maps.Keys(wanted), func(a, b string) int { return ins.findings[a].At.Compare(ins.findings[b].At) })

	// A silent shim is waited for only once: later inspections find its question outstanding, and ask no other.
	for pods := range slices.Chunk(pods, batch) {
		var asked []try.Waiter
		for _, uid := range pods {
			for _, r := range ins.roots[uid] {
				if r.role == evidence.AsShim && ins.askShim(ctx, r.process, ins.tasksOf(uid)) {
					asked = append(asked, ins.shims.questions[r.key()])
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
	held := ins.node.Runtime.Pods[uid]
	if held == nil || !ins.isSubject[uid] {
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
	pod := evidence.PodRef{UID: uid}
	if held := ins.node.Runtime.Pods[uid]; held != nil {
		pod = held.Pod
	}
	for _, r := range ins.roots[uid] {
		if report, asked := ins.shims.report(r.process); asked && (ins.isSubject[uid] || report.Unanswered != "") {
			report.Pod, report.Process = pod, ins.inspect(ctx, r.process, evidence.Process{Role: evidence.AsShim})
			report.Runs = ins.commandOf(ctx, r.process)
			found.Shims = append(found.Shims, report)
		} else if ins.isSubject[uid] && r.role == evidence.AsShim {
			// conmon cannot be asked, but can be seen to be stopped.
			if p := ins.inspect(ctx, r.process, evidence.Process{Role: evidence.AsShim}); p.Stopped || p.FrozenBy != "" {
				found.Shims = append(found.Shims, evidence.Shim{Pod: pod, Process: p})
			}
		}
	}
	if !ins.isSubject[uid] {
		return found
	}
	var members []member
	members, found.Omitted = ins.members(ctx, uid)
	execOutput := ins.execOutput(ctx, uid, members)
	for _, m := range members {
		p := ins.inspect(ctx, m.process, m.evidence)
		p.HoldsExecOutput = p.Role == evidence.InContainer && ins.holdsAny(ctx, m.process, execOutput)
		if p.Role == evidence.AsCNIPlugin || p.Role == evidence.AsOCIRuntime {
			p.Wait = ins.waitOf(ctx, m.process)
		}
		found.Processes = append(found.Processes, p)
	}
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

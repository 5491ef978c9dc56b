package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// goroutines is a list of which each waits for the next.
type goroutines []evidence.Goroutine

func (list goroutines) last() evidence.Goroutine { return list[len(list)-1] }

func (list goroutines) in(parts ...string) bool {
	return slices.ContainsFunc(list, func(g evidence.Goroutine) bool { return g.In(parts...) })
}

// A trail is the part of a wait that lies within the kubelet, the runtime or a shim.
type trail struct {
	// own work for the pod. behind begin with one that has something that the pod needs, and shared says what.
	own, behind goroutines
	shared      string
	// loop is set if that is one of the kubelet's loops, and not a lock.
	loop bool
}

func (t trail) all() goroutines { return slices.Concat(t.own, t.behind) }

// trails returns each way from one of a program's goroutines to one that waits for no other.
func trails(s evidence.Snapshot, work []evidence.Goroutine, role evidence.Role) (all []trail) {
	var way goroutines
	for i, g := range work {
		if g.Role != role || g.Depth > len(way) {
			continue
		}
		if way = append(way[:g.Depth:g.Depth], g); i+1 < len(work) && work[i+1].Depth > g.Depth {
			continue
		}
		t := trail{own: way}
		if at := slices.IndexFunc(way, func(g evidence.Goroutine) bool { return g.Holds }); at > 0 {
			t = trail{own: way[:at], behind: way[at:], shared: "a lock that it appears to hold"}
		}
		t = t.withSharedWait(s)
		// A holder that is making progress is no part of the wait.
		if moves := slices.IndexFunc(t.behind, moving); moves >= 0 {
			t.behind = t.behind[:moves]
		}
		all = append(all, t)
	}
	return all
}

func moving(g evidence.Goroutine) bool { return g.Still < hangsAfter }

// stands reports whether none of the pod's own goroutines has moved.
func (t trail) stands() bool { return !slices.ContainsFunc(t.own, moving) }

// kubeletTrails has those of the pod's own goroutines and, if the pod needs it, that of the main loop. It starts the
// worker of a new pod, and tells an idle one of a deletion.
func kubeletTrails(s evidence.Snapshot) []trail {
	if !s.Call.IsZero() {
		return nil
	}
	all := trails(s, s.Work, evidence.AsKubelet)
	needsLoop := len(s.Work) == 0 && s.Step.Is(step.Assumed) || !syncing(s) && (unadmitted(s) || stopNotBegun(s))
	for _, t := range trails(s, s.Node.Stacks.MainLoop, evidence.AsKubelet) {
		if needsLoop && t.stands() {
			all = append(all, trail{behind: t.all(), shared: "the kubelet's main loop", loop: true})
		}
	}
	return all
}

// runtimeTrails has those that work on a call which the step waits for.
func runtimeTrails(s evidence.Snapshot) []trail {
	return slices.DeleteFunc(trails(s, s.Work, evidence.AsRuntime), func(t trail) bool { return !awaitsCall(s, handledBy(t.own[0])) })
}

// handledBy returns the lifecycle call that a goroutine of the runtime handles, if any.
func handledBy(g evidence.Goroutine) step.Name {
	for _, f := range slices.Backward(g.Frames) {
		if name := step.Name(f.Function[strings.LastIndexByte(f.Function, '.')+1:]); name.Is(step.Lifecycle) && !f.Plumbing() {
			return name
		}
	}
	return ""
}

// awaitsCall reports whether the step cannot end before one of the pod's calls does. The kubelet removes what has
// ended on the side, and a pod seldom waits for that.
func awaitsCall(s evidence.Snapshot, call step.Name) bool {
	inWorker := slices.ContainsFunc(s.Work, func(g evidence.Goroutine) bool {
		return g.Role == evidence.AsKubelet && g.In("."+string(call))
	})
	return s.Step == call || s.MayHide(call) && (!call.Is(step.Removes) || s.API == nil || inWorker)
}

// path has a hop for each goroutine. It goes on to the thread of the last, if that is in a system call.
func (t trail) path(s evidence.Snapshot) (path waitfor.Path) {
	for i, g := range t.all() {
		if i < len(t.own) {
			g.Pod = "" // a stale slot of its stack may name another
		}
		hop := waitfor.Hop{Node: waitfor.Node{Name: goroutineTitle(s, g), PID: g.Of.PID, For: g.Still}}
		if hop.To = (waitfor.Key{Kind: waitfor.Goroutine, ID: fmt.Sprint(g.Of.PID, "/", g.ID)}); i > 0 {
			hop.Verb, hop.Proof = waitfor.WaitsFor, waitfor.Stack
		}
		if i == len(t.own) {
			hop.Detail = "the pod needs " + t.shared
		}
		path = append(path, hop)
	}
	end := t.all().last()
	for _, b := range s.Host.Blocked {
		if end.Wait == "syscall" && b.Of == end.Of && b.Asleep >= hangsAfter {
			return s.Node.Host.Waits.Follow(path, waitfor.Edge{To: b.Key(), Verb: waitfor.WaitsFor, Proof: waitfor.Kernel})
		}
	}
	// Go does not tell a goroutine's thread. If only one has long been asleep in a call on a file, it is likely that one.
	threads := slices.DeleteFunc(slices.Clone(s.Node.Host.Waits), func(v waitfor.Vertex) bool {
		return v.Key.Kind != waitfor.Thread || v.Node.PID != end.Of.PID || v.Node.For < hangsAfter
	})
	if end.Wait == "syscall" && !end.In("os/exec.") && len(threads) == 1 {
		return s.Node.Host.Waits.Follow(path, waitfor.Edge{To: threads[0].Key, Verb: waitfor.WaitsFor, Proof: waitfor.Guess})
	}
	return path
}

// inLockOrSyscall reports whether the goroutine waits for a lock or in a system call, neither of which is meant to last.
func inLockOrSyscall(g evidence.Goroutine) bool {
	return strings.HasSuffix(g.Wait, "Lock") || g.Wait == "syscall"
}

// criCall returns the CRI method that the kubelet's goroutine is calling, if any.
func criCall(g evidence.Goroutine) step.Name {
	return step.Name(methodOf(g, "v1.(*runtimeServiceClient).", "v1.(*imageServiceClient)."))
}

// blockedIn words a trail that stands still, for the program that it starts in.
func blockedIn(s evidence.Snapshot, program string, t trail) Cause {
	end := t.all().last()
	what, advice := awaited(s, end)
	cause := Cause{
		Summary: fmt.Sprintf("%s is blocked%s, waiting for %s", program, while(s, t.own), what),
		Advice:  "ask the node's operator to run crilens explain --verbose for this pod",
		Culprit: string(end.Role) + " in " + functionOf(end).Function,
		OperatorAdvice: cmp.Or(advice, "search "+program+"'s bug reports for "+functionOf(end).Short()+
			"; if it stays there, restart it, which running containers survive") + ". Save the stacks first",
		Command: command("crilens", "explain", "--verbose", s.Pod.String()),
	}
	switch behind := fmt.Sprintf("is blocked%s, waiting for %s", while(s, t.behind), what); {
	case len(t.behind) == 0:
	case t.loop:
		cause.Summary = fmt.Sprintf("the pod waits behind %s: %s %s", whoseWork(s, t.behind[0]), t.shared, behind)
	default:
		cause.Summary = fmt.Sprintf("the pod waits behind %s: %s %s, and appears to hold a lock that this pod needs", whoseWork(s, end), program, behind)
	}
	path := t.path(s)
	if cause.Summary += itsCondition(s, path); len(path) == 1 {
		cause.Evidence = []Fact{goroutineFact(s, end)}
	}
	return cause.along(s, path)
}

func whoseWork(s evidence.Snapshot, g evidence.Goroutine) string {
	return cmp.Or(when(g.Pod != "" && g.Pod != s.Pod.UID, "another pod"), "other work")
}

// functionOf returns the innermost frame of the program's own code.
func functionOf(g evidence.Goroutine) evidence.Frame { return g.Frames[g.Innermost()] }

func goroutineTitle(s evidence.Snapshot, g evidence.Goroutine) string {
	text := fmt.Sprintf("goroutine %d of %s in %s [%s]", g.ID, g.Of, functionOf(g).Short(), g.Wait)
	if other := s.Node.Runtime.Pods[g.Pod]; other != nil && g.Pod != s.Pod.UID {
		text += ", for pod " + other.Pod.String()
	}
	return text
}

func goroutineFact(s evidence.Snapshot, g evidence.Goroutine) Fact {
	text := goroutineTitle(s, g) + when(!moving(g), " has not moved for "+safetext.Duration(g.Still)) + when(g.Holds, "; it appears to hold the lock")
	return Fact{Text: text, PID: g.Of.PID}
}

// workFacts says where each of the pod's goroutines is, or why that is not known.
func workFacts(s evidence.Snapshot) (facts []Fact) {
	facts = asFacts(s.Node.Stacks.Blind...)
	for _, g := range s.Work {
		if !g.Idle() {
			facts = append(facts, goroutineFact(s, g))
		}
	}
	return facts
}

// stackFacts is workFacts with the stacks, and with the kubelet's main loop if that is held up.
func stackFacts(s evidence.Snapshot) (facts []Fact) {
	facts = asFacts(s.Node.Stacks.Blind...)
	work := s.Work
	if loop := s.Node.Stacks.MainLoop; len(loop) > 0 && loop[0].Still >= hangsAfter && (loop[0].Pod == "" || loop[0].Pod != s.Pod.UID) {
		work = slices.Concat(work, loop)
	}
	for _, g := range work {
		facts = append(facts, goroutineFact(s, g))
		for i, f := range g.Frames {
			// Of the libraries further out, only the function that the program called says anything.
			called := i+1 < len(g.Frames) && !g.Frames[i+1].Plumbing()
			if !f.Plumbing() || called && i < g.Innermost() {
				facts = append(facts, Fact{Text: "  at " + f.Short()})
			}
		}
	}
	return facts
}

// while says in plain words what the trail is doing, going by its innermost function that is known.
func while(s evidence.Snapshot, t goroutines) string {
	all := slices.Concat(s.Node.Runtime.Profile().Places, places)
	for _, g := range slices.Backward(t) {
		for _, f := range g.Frames {
			if p, listed := find(all, func(p [2]string) bool { return f.In(p[0]) }); listed {
				return " while " + p[1]
			}
		}
	}
	return ""
}

// awaited says in plain words what a goroutine waits for, and gives the advice for that if a restart is not the way.
func awaited(s evidence.Snapshot, g evidence.Goroutine) (what, advice string) {
	inner, runtime := evidence.Goroutine{Frames: g.Frames[:g.Innermost()+1]}, s.Node.Runtime.Profile()
	switch {
	case strings.HasSuffix(g.Wait, "Lock"):
		return "a lock", ""
	case g.CallsShim():
		return "the pod's shim", ""
	case inner.In("(*PodSandbox).Wait", ").waitSandboxStop"), inner.In(runtime.AwaitsExit...):
		return "word that the pod's process has ended", ""
	case inner.In(runtime.HoldsRetry...):
		return "this retry to time out", "wait: the runtime holds each retry until it times out, and gives the next one what the first attempt has made"
	case inner.In("os/exec.(*Cmd).", "os.(*Process).Wait"):
		return "a program that it started", ""
	case inner.In("k8s.io/client-go/util/flowcontrol."):
		return "its turn under the kubelet's rate limit for requests to the API server",
			"raise kubeAPIQPS, or mend the pods for which the kubelet keeps asking, which \"crilens status\" lists"
	case inner.In("k8s.io/client-go/rest."):
		return "the API server", ""
	case inner.In("net/http."):
		return "the answer to an HTTP request", ""
	case inner.In("google.golang.org/grpc.", "containerd/ttrpc."):
		return "another program's answer", ""
	case g.Wait == "syscall":
		return "a system call to return", "find the filesystem, driver or scanner that holds up the system call, as a restart would not help"
	case g.Wait == "IO wait":
		return "a socket or a pipe", ""
	}
	return "another part of itself", ""
}

// Parts of the names of the runtime's functions.
const (
	snapshotRecords = "/metadata.(*snapshotter)."
	databaseWrite   = "/metadata.(*DB).Update"
	nriAdaptation   = "/nri/pkg/adaptation.(*Adaptation)."
)

// sharedWaits are the locks and loops for which a pod's goroutine waits without a pointer that leads to their holder.
var sharedWaits = []struct {
	name string
	loop bool
	// waits tells the goroutine that needs it, and holds the one that keeps it from that.
	waits func(s evidence.Snapshot, g evidence.Goroutine) bool
	holds func(s evidence.Snapshot, waiter, g evidence.Goroutine) bool
}{
	{"the node's one NRI lock", false, queuesIn(nriAdaptation, "/nri.(*local)."),
		func(_ evidence.Snapshot, _, g evidence.Goroutine) bool { return callTo(evidence.NRIPlugin, g) != "" }},
	{"the lock on containerd's database", false, queuesIn("bbolt.(*DB).beginRWTx", databaseWrite),
		func(_ evidence.Snapshot, waiter, g evidence.Goroutine) bool {
			return callTo(evidence.Snapshotter, g) != "" && g.In(databaseWrite) && waiter.In(databaseWrite)
		}},
	{"containerd's lock on the snapshotter", false, queuesIn(snapshotRecords), keepsSnapshotter},
	// Every sync waits for the next relist, so two looks can find two such waits. It is one only if the relist stands too.
	{"the kubelet's relist (PLEG)", true, func(_ evidence.Snapshot, g evidence.Goroutine) bool { return g.In(").GetNewerThan") }, runs("PLEG).Relist")},
	{"the volume manager's one populator", true, awaitsVolumeManager, runs("Populator).populatorLoop")},
	{"the volume manager's one reconciler", true, awaitsVolumeManager, runs("reconciler).reconcile")},
}

// withSharedWait leads the trail on to the holder of one of those, if that stands still.
func (t trail) withSharedWait(s evidence.Snapshot) trail {
	waiter, others := t.own.last(), s.Node.Stacks.Kubelet
	if waiter.Role == evidence.AsRuntime {
		others = s.Node.Stacks.Runtime
	}
	for _, shared := range sharedWaits {
		if !shared.waits(s, waiter) {
			continue
		}
		var holder evidence.Goroutine
		for _, g := range others {
			if g.Still > holder.Still && shared.holds(s, waiter, g) {
				holder = g
			}
		}
		if !moving(holder) {
			return trail{t.own, goroutines{holder}, shared.name, shared.loop}
		}
	}
	return t
}

// queuesIn tells a goroutine that waits for a lock which a function with one of these parts in its name wants.
func queuesIn(parts ...string) func(evidence.Snapshot, evidence.Goroutine) bool {
	return func(_ evidence.Snapshot, g evidence.Goroutine) bool {
		return g.In("sync.(*Mutex).Lock", "sync.(*Mutex).lockSlow", "sync.(*RWMutex).", "sync.runtime_Semacquire") &&
			functionOf(g).In(parts...)
	}
}

func runs(function string) func(evidence.Snapshot, evidence.Goroutine, evidence.Goroutine) bool {
	return func(_ evidence.Snapshot, _, g evidence.Goroutine) bool { return g.In(function) }
}

// keepsSnapshotter goes by the garbage collector: it takes this lock alone, and all wait behind it while it waits for any other call.
func keepsSnapshotter(s evidence.Snapshot, waiter, g evidence.Goroutine) bool {
	call := callTo(evidence.Snapshotter, g)
	if call == "" || call == "Cleanup" || !g.In(snapshotRecords+"createSnapshot", snapshotRecords+"Commit", snapshotRecords+"Update", snapshotRecords+"garbageCollect") {
		return false
	}
	plugin := calledBy(s, evidence.Snapshotter, g)
	wanted, _ := waiter.FrameIn(snapshotRecords)
	return slices.Contains(wanted.Names, plugin.Name) || usesSnapshotter(s, plugin)
}

// awaitsVolumeManager tells the worker of a pod whose volumes the kubelet has not turned to: none is there, and none has failed.
func awaitsVolumeManager(s evidence.Snapshot, g evidence.Goroutine) bool {
	if _, failed := loggedFailure(s); failed || s.API == nil || !g.In(").WaitForAttachAndMount") {
		return false
	}
	return !slices.ContainsFunc(evidence.NeededVolumes(s.API), func(v *corev1.Volume) bool {
		return v.HostPath == nil && !slices.ContainsFunc(s.Volumes.Unready, func(u evidence.Volume) bool { return u.Name == v.Name && u.State == evidence.VolumeAbsent })
	})
}

// behindLoop reports whether the pod waits for one of the kubelet's loops, and that stands still.
func behindLoop(s evidence.Snapshot) bool {
	return slices.ContainsFunc(trails(s, s.Work, evidence.AsKubelet), func(t trail) bool { return t.loop })
}

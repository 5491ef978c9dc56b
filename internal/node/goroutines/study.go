package goroutines

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/gomem"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// look is what one look at a process found.
type look struct {
	all []evidence.Goroutine
	// work has, by pod UID, the goroutines for Snapshot.Work.
	work map[string][]evidence.Goroutine
	// mainLoop is for Stacks.MainLoop.
	mainLoop []evidence.Goroutine
	err      error
}

type place struct{ goroutine, stack uint64 }

// podWorker is the kubelet's loop for one pod, whose UID is its argument.
const podWorker = "kubelet.(*podWorkers).podWorkerLoop"

// mainLoop takes one piece of the kubelet's work at a time, or waits for the next.
const mainLoop = "kubelet.(*Kubelet).syncLoopIteration"

// handlers are parts of the names of the functions that work for one pod at a time, besides the runtime's.
var handlers = []string{
	podWorker,
	"kubelet.(*Kubelet).HandlePodAdditions",
	"/operationexecutor.(*operationGenerator).Generate",
	"/task.(*service).", "/runc/v2.(*service).", // the shim
}

// watchers are parts of the names of the functions that wait for as long as a container runs.
var watchers = []string{"(*service).Wait", "ExitMonitor", "waitSandboxExit", "(*criService).GetContainerEvents"}

// stopsContainer has endings of the names of the functions that are given the container to stop.
var stopsContainer = []string{").killContainer", ").executePreStopHook", ").StopContainer"}

// Evidence returns what a goroutine shows without a search of the heap.
func Evidence(g gomem.Goroutine) evidence.Goroutine {
	frames := make([]evidence.Frame, len(g.Frames))
	for i, f := range g.Frames {
		frames[i].Function = f.Function
	}
	return evidence.Goroutine{ID: g.ID, Wait: g.Wait, Frames: frames}
}

// study ties goroutines to their pods, and to the goroutines that they wait for.
func (p *program) study(process *gomem.Process, all []gomem.Goroutine, id identity, known known) look {
	now, since := time.Now(), make(map[place]time.Time, len(all))
	seen := look{all: make([]evidence.Goroutine, len(all)), work: map[string][]evidence.Goroutine{}}
	for i, g := range all {
		at := place{g.ID, g.Place}
		since[at] = cmp.Or(p.since[at], now)
		seen.all[i] = Evidence(g)
		seen.all[i].Of, seen.all[i].Role, seen.all[i].Still = id.ProcessRef, id.role, now.Sub(since[at])
	}
	p.since = since

	// A look has only so many reads. They go first to finding each handler's pod, and then to the names in calls to
	// plugins, from the goroutines that are deepest in the program's own code. One that waits for work has none.
	search := process.Search(known.names)
	depths := make([]int, len(all))
	var heads, order []int
	for i, g := range seen.all {
		if g.In(pluginClients...) || id.role == "" {
			order = append(order, i)
			for _, f := range g.Frames {
				if !f.Plumbing() {
					depths[i]++
				}
			}
		}
		if seen.all[i].Pod = podOf(search, all[i], known); known.wanted[seen.all[i].Pod] {
			heads = append(heads, i)
		}
		seen.all[i].Container = nameIn(search, all[i], known.containers, 0, false, stopsContainer...)
		if id.role == evidence.AsRuntime {
			seen.all[i].Image = nameIn(search, all[i], known.images, 1, false, known.runtime.Pulls...)
			seen.all[i].Spool = nameIn(search, all[i], known.spools, 1, true, known.runtime.FillsSpool...)
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(depths[b], depths[a]) })
	for hops := 1; hops <= 2; hops++ {
		for _, i := range order {
			if depths[i] > hops+1 || hops == 1 && id.role == "" {
				name(search, all[i], seen.all[i].Frames, hops)
			}
		}
	}

	links := links{process: process, raw: all, all: seen.all, awaited: map[int][]int{}}
	for _, i := range heads {
		pod := seen.all[i].Pod
		seen.work[pod] = links.follow(seen.work[pod], i)
	}
	for i, g := range seen.all {
		if g.In(mainLoop) && !strings.HasSuffix(g.Frames[g.Innermost()].Function, mainLoop) {
			seen.mainLoop = links.follow(nil, i)
		}
	}
	return seen
}

// name fills in the frames' Names.
func name(search *gomem.Search, g gomem.Goroutine, frames []evidence.Frame, hops int) {
	for i := range frames {
		if frames[i].Plumbing() {
			continue
		}
		for _, m := range search.Mentions(g.Frames[i], hops) {
			if !slices.Contains(frames[i].Names, m.Name) {
				frames[i].Names = append(frames[i].Names, m.Name)
			}
			if m.Argument && m.Hops <= 1 && !slices.Contains(frames[i].Arguments, m.Name) {
				frames[i].Arguments = append(frames[i].Arguments, m.Name)
			}
		}
	}
}

// nameIn returns the one among the names that any of the functions leads to through at most so many objects; empty
// unless there is exactly one. A variable, unlike an argument, can be left from an earlier call.
func nameIn(search *gomem.Search, g gomem.Goroutine, among map[string]string, hops int, variables bool, functions ...string) (found string) {
	for _, f := range g.Frames {
		if !slices.ContainsFunc(functions, func(ending string) bool { return strings.HasSuffix(f.Function, ending) }) {
			continue
		}
		for _, m := range search.Mentions(f, hops) {
			if name := among[m.Name]; name != "" && (m.Argument || variables) {
				if found != "" && found != name {
					return ""
				}
				found = name
			}
		}
	}
	return found
}

// podOf returns the UID of the pod that a handler works for. As a stale slot can name any pod, the frames from the
// handler inwards have a vote, in which what is near and what is an argument counts for more. It must be clear.
func podOf(search *gomem.Search, g gomem.Goroutine, known known) string {
	outermost := -1
	for i, f := range g.Frames {
		if f := (evidence.Frame{Function: f.Function}); f.In(watchers...) {
			return ""
		} else if f.In(handlers...) || f.In(known.runtime.Handlers...) {
			outermost = i
		}
	}
	if outermost < 0 {
		return ""
	}
	if top := g.Frames[outermost]; strings.HasSuffix(top.Function, podWorker) {
		for _, m := range search.Mentions(top, 0) {
			if m.Argument {
				return known.pods[m.Name]
			}
		}
		return ""
	}
	votes := map[string]int{}
	var total int
	for _, f := range g.Frames[:outermost+1] {
		if (evidence.Frame{Function: f.Function}).Plumbing() {
			continue
		}
		for _, m := range search.Mentions(f, 1) {
			if pod := known.pods[m.Name]; pod != "" {
				weight := 2 - m.Hops
				if m.Argument {
					weight *= 2
				}
				votes[pod], total = votes[pod]+weight, total+weight
			}
		}
	}
	for pod, n := range votes {
		if n >= 2 && 3*n > 2*total {
			return pod
		}
	}
	return ""
}

// maxWork bounds the goroutines of one pod in one process.
const maxWork = 16

// links finds which goroutine of a process waits for which. Goroutines go by their index.
type links struct {
	process *gomem.Process
	raw     []gomem.Goroutine
	all     []evidence.Goroutine
	awaited map[int][]int
}

// follow appends a goroutine to a pod's work, followed by those that it waits for.
func (l *links) follow(work []evidence.Goroutine, head int) []evidence.Goroutine {
	var visit func(i, depth int, pod string, holds bool)
	visit = func(i, depth int, pod string, holds bool) {
		g := l.all[i]
		if len(work) >= maxWork || slices.ContainsFunc(work, func(w evidence.Goroutine) bool { return w.ID == g.ID }) {
			return
		}
		if g.Depth, g.Holds = depth, holds; !holds {
			g.Pod = cmp.Or(g.Pod, pod)
			l.all[i].Pod = g.Pod
		}
		work = append(work, g)
		for _, next := range l.awaitedBy(i) {
			visit(next, depth+1, g.Pod, l.raw[i].Locked())
		}
	}
	visit(head, 0, "", false)
	return work
}

func (l *links) awaitedBy(i int) []int {
	found, known := l.awaited[i]
	if !known && !l.all[i].Idle() {
		if l.raw[i].Locked() {
			found = l.holder(i)
		} else {
			found = l.children(i)
		}
		l.awaited[i] = found
	}
	return found
}

// children returns the goroutines that this one started and now waits for. Two of three signs must agree: it is their
// parent, which Go records from 1.21 on; they have the channel or WaitGroup that it waits for; and they were started by
// the function that waits.
func (l *links) children(i int) (found []int) {
	g := l.raw[i]
	if g.Wait == "syscall" || g.Wait == "IO wait" || g.Wait == "sleep" {
		return nil
	}
	target := l.process.TargetOf(g)
	waiting := g.Frames[:min(len(g.Frames), l.all[i].Innermost()+1)]
	for j, child := range l.raw {
		if j == i || child.Parent != 0 && child.Parent != g.ID {
			continue
		}
		startedHere := slices.ContainsFunc(waiting, func(f gomem.Frame) bool { return f.Function == child.CreatedBy })
		isChild := child.Parent == g.ID
		if l.all[j].In(watchers...) || !isChild && !startedHere {
			continue
		}
		if isChild && startedHere || slices.ContainsFunc(child.Frames, func(f gomem.Frame) bool { return f.PointsAt(target) }) {
			found = append(found, j)
		}
	}
	return found
}

// holder returns the goroutine that holds the lock which this one waits for. Go does not record that. It is taken to be
// the only one that has the lock's address, in the package that wants the lock, without waiting for it.
func (l *links) holder(i int) (found []int) {
	target := l.process.TargetOf(l.raw[i])
	wanter := slices.IndexFunc(l.all[i].Frames, func(f evidence.Frame) bool { return !f.Standard() })
	if wanter < 0 {
		return nil
	}
	wantedIn := l.all[i].Frames[wanter].Package()
	for j, g := range l.raw {
		if g.Locked() && l.process.TargetOf(g).Overlaps(target) {
			continue
		}
		for k, f := range g.Frames {
			if l.all[j].Frames[k].Package() == wantedIn && f.PointsAt(target) {
				found = append(found, j)
				break
			}
		}
	}
	if len(found) > 1 {
		return nil
	}
	return found
}

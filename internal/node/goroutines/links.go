package goroutines

import (
	"cmp"
	"slices"

	"github.com/crilens/crilens/internal/node/gomem"
	"github.com/crilens/crilens/internal/pod/evidence"
)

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

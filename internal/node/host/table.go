package host

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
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

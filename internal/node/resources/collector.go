// Package resources measures what a node can run out of. Its filesystems take a few system calls, and are always
// measured; the rest is counted only while a step may lack it.
package resources

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

const (
	// A count that reads every lease or every descriptor stands for this long.
	leasesGap, inotifyGap = 2 * time.Second, 30 * time.Second
	// late is for how long after that a measurement is used while the next has not ended.
	late = 10 * time.Second
	// maxBlocked is more than there are meters, but for directories that have moved.
	maxBlocked = 16
)

// A Collector measures the node. Only BlockedSince is safe for concurrent use.
type Collector struct {
	pool  *try.Pool
	reads map[string]*try.One[[]evidence.Resource]
}

// A meter is one read that may block. It is repeated after gap.
type meter struct {
	name string
	gap  time.Duration
	read func() []evidence.Resource
}

// New returns a Collector for the node that it runs on.
func New() *Collector {
	return &Collector{pool: try.NewPool(maxBlocked), reads: map[string]*try.One[[]evidence.Resource]{}}
}

// BlockedSince returns when the oldest outstanding read began; zero if there is none.
func (co *Collector) BlockedSince() time.Time { return try.Oldest(co.pool) }

// Gather finds Node.Resources. It follows the collector of processes.
func (co *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	found, err := co.measure(ctx, metersFor(view, in))
	return func(to *evidence.Inspection) { to.Node.Resources = found }, err
}

// measure waits for a read only once, so that a dead mount does not slow every inspection.
func (co *Collector) measure(ctx context.Context, meters []meter) (found []evidence.Resource, err error) {
	var started []try.Waiter
	for _, m := range meters {
		read := cmp.Or(co.reads[m.name], &try.One[[]evidence.Resource]{})
		co.reads[m.name] = read
		if _, ended := read.Latest(); time.Since(ended) >= m.gap && read.Start(co.pool, m.read) {
			started = append(started, read)
		}
	}
	for _, read := range started {
		read.Wait(ctx)
	}
	for _, m := range meters {
		if resources, ended := co.reads[m.name].Latest(); time.Since(ended) < m.gap+late {
			found = merge(found, resources)
		} else {
			err = errors.New("cannot measure " + m.name)
		}
	}
	return found, err
}

// merge makes one resource of a filesystem that serves several scopes.
func merge(all, more []evidence.Resource) []evidence.Resource {
	for _, r := range more {
		i := slices.IndexFunc(all, func(o evidence.Resource) bool { return o.Kind == r.Kind && o.Path == r.Path && o.Range == r.Range })
		if i < 0 {
			all = append(all, r)
		} else if !slices.Contains(all[i].Scopes, r.Scopes[0]) {
			all[i].Scopes = slices.Concat(all[i].Scopes, r.Scopes)
		}
	}
	return all
}

func metersFor(view *proc.View, in evidence.Inspection) []meter {
	node, runtime := in.Node, in.Node.Host.Runtime.Ref()
	meters := filesystemMeters(node)
	hinted := func(kind evidence.ResourceKind) bool {
		return slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool { return s.Failure.HintsAt(kind) })
	}
	// Without the proxy no error is seen, and a missing sandbox is all the hint that there is.
	blind := slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool { return s.MayHide(step.RunPodSandbox) && s.LacksSandbox() })
	if blind || hinted(evidence.PIDs) {
		meters = append(meters, meter{"PIDs", 0, func() []evidence.Resource {
			return pids(view, runtime.PID, node.Runtime.Pods)
		}})
	}
	if blind || hinted(evidence.Descriptors) {
		meters = append(meters, meter{"descriptors", 0, func() []evidence.Resource { return descriptors(view, runtime.PID) }})
	}
	if (blind || hinted(evidence.Addresses)) && node.ListedAnew() {
		meters = append(meters, meter{"addresses", leasesGap, func() []evidence.Resource { return addresses(in) }})
	}
	if slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool {
		f := s.Failure
		return f.Step != step.PullImage && (f.HintsAt(evidence.InotifyInstances) || f.HintsAt(evidence.InotifyWatches))
	}) {
		meters = append(meters, meter{"inotify", inotifyGap, func() []evidence.Resource { return inotify(view, runtime.PID) }})
	}
	return meters
}

// number is zero for what is no number, such as "max".
func number(s string) int64 {
	n, _ := strconv.ParseInt(s, 10, 64)
	return n
}

// limited is a resource whose limit a file sets. There is none if the file sets none.
func limited(kind evidence.ResourceKind, scope evidence.Scope, file string, used int64, top evidence.Consumer) []evidence.Resource {
	total := number(proc.Text(file))
	if total <= 0 {
		return nil
	}
	return []evidence.Resource{{Kind: kind, Scopes: []evidence.Scope{scope}, Path: file, Used: used, Total: total, Top: top}}
}

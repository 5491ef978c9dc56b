// Package goroutines gathers what the goroutines of the kubelet, the runtime, shims and plugins wait for, and which pod
// each works for.
package goroutines

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/node/gomem"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
)

const (
	// maxOthers bounds the shims, and the plugins, that one inspection looks into.
	maxOthers = 8
	// forgetAfter is the longest time between two looks over which a stack counts as the same.
	forgetAfter = 25 * time.Second
)

// A Collector compares each look with the one before, so keep one for all inspections. Only BlockedSince is safe for
// concurrent use.
type Collector struct {
	enabled bool
	cache   gomem.Cache
	// Shims and plugins that block must leave room for the kubelet and the runtime.
	daemons, others *try.Pool
	programs        map[identity]*program
}

type identity struct {
	evidence.ProcessRef
	role evidence.Role
}

func (id identity) daemon() bool {
	return id.role == evidence.AsKubelet || id.role == evidence.AsRuntime
}

// program is a process that is being looked into.
type program struct {
	try.One[look]
	// since has, for each stack of the last look, when it was first seen.
	since map[place]time.Time
}

// New returns a Collector, which unless enabled reads nothing and says so.
func New(enabled bool) *Collector {
	return &Collector{enabled: enabled, daemons: try.NewPool(4), others: try.NewPool(maxOthers), programs: map[identity]*program{}}
}

// BlockedSince returns when the oldest outstanding look began; zero if there is none.
func (co *Collector) BlockedSince() time.Time { return try.Oldest(co.daemons, co.others) }

// Gather finds Node.Stacks and each step's Work. It needs the evidence of the collector of processes.
func (co *Collector) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	maps.DeleteFunc(co.programs, func(_ identity, p *program) bool { return !p.Outstanding() && time.Since(p.Began()) > forgetAfter })
	if !in.NeedsExplaining() {
		return nil, nil
	}
	if !co.enabled {
		return func(to *evidence.Inspection) {
			to.Node.Stacks.Blind = []string{"could not look into the kubelet and the runtime: probes.goroutines is false"}
		}, nil
	}
	var stacks evidence.Stacks
	known := knownIn(in)
	lookInto := func(process evidence.ProcessRef, role evidence.Role) look {
		if process.PID == 0 {
			return look{}
		}
		id := identity{process, role}
		seen := co.look(ctx, id, known)
		if seen.err != nil && !errors.Is(seen.err, fs.ErrNotExist) && (id.daemon() || !errors.Is(seen.err, gomem.ErrNotGo)) {
			err = fmt.Errorf("could not look into %s: %w", process, seen.err)
			stacks.Blind = append(stacks.Blind, err.Error())
		}
		return seen
	}
	kubelet := lookInto(in.Node.Host.Kubelet.Ref(), evidence.AsKubelet)
	runtime := lookInto(in.Node.Host.Runtime.Ref(), evidence.AsRuntime)
	stacks.Kubelet, stacks.MainLoop, stacks.Runtime = kubelet.all, kubelet.mainLoop, runtime.all
	for _, plugin := range called(in, slices.Concat(kubelet.all, runtime.all)) {
		stacks.Plugins = append(stacks.Plugins, lookInto(plugin, "").all...)
	}

	work := make([][]evidence.Goroutine, len(in.Steps))
	shims := map[evidence.ProcessRef]look{}
	for i, s := range in.Steps {
		work[i] = slices.Concat(kubelet.work[s.Pod.UID], runtime.work[s.Pod.UID])
		if s.SkipCostlyCollectors || !slices.ContainsFunc(runtime.work[s.Pod.UID], evidence.Goroutine.CallsShim) {
			continue
		}
		for _, shim := range s.Host.Shims {
			ref := shim.Process.Ref()
			if _, seen := shims[ref]; !seen && len(shims) < maxOthers {
				shims[ref] = lookInto(ref, evidence.AsShim)
			}
			work[i] = append(work[i], shims[ref].work[s.Pod.UID]...)
		}
	}
	return func(to *evidence.Inspection) {
		to.Node.Stacks = stacks
		for i := range work {
			to.Steps[i].Work = work[i]
		}
	}, err
}

// look waits for a look at one process for as long as ctx allows.
func (co *Collector) look(ctx context.Context, id identity, known known) look {
	p := co.programs[id]
	if p == nil {
		p = &program{}
		co.programs[id] = p
	}
	pool := co.others
	if id.daemon() {
		pool = co.daemons
	}
	started := ctx.Err() == nil && p.Start(pool, func() (seen look) {
		seen.err = co.cache.Look(id.PID, func(process *gomem.Process) error {
			all, err := process.Goroutines()
			seen = p.study(process, all, id, known)
			return err
		})
		return seen
	})
	if !started || !p.Wait(ctx) {
		return look{err: errors.New("its memory was not read in time")}
	}
	seen, _ := p.Latest()
	return seen
}

var pluginClients = slices.Concat(slices.Collect(maps.Values(evidence.PluginClients))...)

// called returns the processes of the plugins that are being called. A caller that names none may be calling any.
// A CSI driver may still be at work on a call that the kubelet has given up, so one whose volume is awaited counts too.
func called(in evidence.Inspection, callers []evidence.Goroutine) (found []evidence.ProcessRef) {
	callers = slices.DeleteFunc(callers, func(g evidence.Goroutine) bool { return !g.In(pluginClients...) })
	for _, p := range in.Node.Plugins {
		calls := func(g evidence.Goroutine) bool {
			named := func(o evidence.Plugin) bool {
				return o.Kind == p.Kind && o.Process.PID != 0 && (g.Mentions(o.Name) || g.Mentions(o.Socket))
			}
			return g.In(evidence.PluginClients[p.Kind]...) && (named(p) || !slices.ContainsFunc(in.Node.Plugins, named))
		}
		awaits := func(s evidence.Snapshot) bool {
			return p.Kind == evidence.CSIDriver && slices.ContainsFunc(slices.Concat(s.Volumes.Unready, s.Volumes.Unreleased), func(v evidence.Volume) bool { return v.CSI.Driver == p.Name })
		}
		if ref := p.Process.Ref(); ref.PID != 0 && !slices.Contains(found, ref) && (slices.ContainsFunc(callers, calls) || slices.ContainsFunc(in.Steps, awaits)) {
			found = append(found, ref)
		}
	}
	return found[:min(len(found), maxOthers)]
}

// known is the names that crilens has from elsewhere. No other string is taken from a program's memory.
type known struct {
	names gomem.Names
	// pods has the pod's UID for each name that only one pod has.
	pods map[string]string
	// containers and spools have each ID under itself, and images each image under the name that the kubelet gives it.
	containers, images, spools map[string]string
	runtime                    *evidence.Profile
	// wanted has the UIDs of the pods with a step to explain.
	wanted map[string]bool
}

func knownIn(in evidence.Inspection) known {
	k := known{pods: in.Node.Runtime.Owners(in.Steps...), containers: map[string]string{}, images: map[string]string{}, wanted: map[string]bool{}}
	k.spools, k.runtime = map[string]string{}, in.Node.Runtime.Profile()
	var names []string
	for _, spool := range in.Node.Host.Spools {
		k.spools[spool.ID], names = spool.ID, append(names, spool.ID)
	}
	for uid, pod := range in.Node.Runtime.Pods {
		k.pods[uid] = uid
		for _, c := range pod.Containers {
			k.containers[c.ID] = c.ID
		}
	}
	for _, s := range in.Steps {
		if uid := s.Pod.UID; uid != "" {
			k.pods[uid] = uid
			k.wanted[uid] = k.wanted[uid] || !s.SkipCostlyCollectors
		}
		k.images[s.Image] = s.Image
		for _, c := range s.Specs() {
			k.images[c.Image], k.images[c.Image+":latest"] = c.Image, c.Image
		}
		for _, v := range s.Claims {
			names = append(names, v.Name)
		}
		for _, v := range slices.Concat(s.Volumes.Unready, s.Volumes.Unreleased) {
			names = append(names, v.Name, v.Source, v.CSI.Handle)
		}
	}
	for _, p := range in.Node.Plugins {
		names = append(names, p.Name, p.Socket)
	}
	k.names = gomem.NewNames(slices.Concat(names, slices.Collect(maps.Keys(k.pods)), slices.Collect(maps.Keys(k.images))))
	return k
}

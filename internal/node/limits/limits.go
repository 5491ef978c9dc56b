// Package limits reads the memory and PID limits of the cgroups that the kubelet makes for pods.
package limits

import (
	"context"
	"errors"
	"path"
	"regexp"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// maxDepth is how far below the top of a hierarchy the kubelet's cgroupRoot may have put all pods.
const maxDepth = 3

// The names under the cgroupfs driver and under systemd's, which repeats those of the slices above.
var (
	allPods  = regexp.MustCompile(`(^|-)kubepods(\.slice)?$`)
	qosClass = regexp.MustCompile(`(^|-)(burstable|besteffort)(\.slice)?$`)
	onePod   = regexp.MustCompile(`(?:^|-)pod([0-9a-f_-]+)(?:\.slice)?$`)
)

// Collector has at most one read outstanding. It is not safe for concurrent use.
type Collector struct {
	reads try.One[map[string]evidence.Limits]
	pool  *try.Pool
	// memory and pids are the cgroups of all pods, once they are found. They belong to the outstanding read.
	memory, pids string
}

// New returns a Collector for the node that it runs on.
func New() *Collector { return &Collector{pool: try.NewPool(1)} }

// BlockedSince returns when the outstanding read began; zero if there is none.
func (p *Collector) BlockedSince() time.Time { return try.Oldest(p.pool) }

// Gather finds the Limits of each pod that is yet to start a sandbox or a container.
func (p *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	wanted := map[string]bool{}
	for _, s := range in.Steps {
		if s.Pod.UID != "" && !s.Deleting && s.MayBeIn(step.RunPodSandbox, step.CreateContainer, step.StartContainer) {
			wanted[s.Pod.UID] = true
		}
	}
	if len(wanted) == 0 {
		return nil, nil
	}
	p.reads.Start(p.pool, func() map[string]evidence.Limits { return p.read(view, wanted) })
	if !p.reads.Wait(ctx) {
		err = errors.New("the pods' cgroups could not be read in time")
	}
	found, _ := p.reads.Latest()
	return func(to *evidence.Inspection) {
		for i := range to.Steps {
			to.Steps[i].Limits = found[to.Steps[i].Pod.UID]
		}
	}, err
}

func (p *Collector) read(view *proc.View, wanted map[string]bool) map[string]evidence.Limits {
	if p.memory == "" && p.pids == "" {
		h := view.Hierarchies()
		p.memory, p.pids = findAllPods(h.MemoryRoot()), findAllPods(h.PIDsRoot())
	}
	memory, pids := podFolders(p.memory), podFolders(p.pids)
	found := map[string]evidence.Limits{}
	for uid := range wanted {
		var l evidence.Limits
		if dir, ok := memory[uid]; ok {
			l.Memory = proc.MemoryLimit(dir)
		}
		if dir, ok := pids[uid]; ok {
			l.PIDs = proc.PIDLimit(dir)
		}
		found[uid] = l
	}
	return found
}

// findAllPods takes the shallowest, as any other is that of a node which runs in a container.
func findAllPods(root string) string {
	level := []string{root}
	for range maxDepth {
		var below []string
		for _, dir := range level {
			for _, child := range proc.Subgroups(dir) {
				if allPods.MatchString(path.Base(child)) {
					return child
				}
				below = append(below, child)
			}
		}
		level = below
	}
	return ""
}

// podFolders lists the pods' cgroups by UID.
func podFolders(top string) map[string]string {
	folders := map[string]string{}
	for queue := proc.Subgroups(top); len(queue) > 0; queue = queue[1:] {
		name := path.Base(queue[0])
		if m := onePod.FindStringSubmatch(name); m != nil {
			folders[strings.ReplaceAll(m[1], "_", "-")] = queue[0]
		} else if qosClass.MatchString(name) {
			queue = append(queue, proc.Subgroups(queue[0])...)
		}
	}
	return folders
}

package resources

import (
	"context"
	"path"
	"strings"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/lazy"
)

// maxDepth is how far below the top of a hierarchy the kubelet's cgroupRoot may have put all pods.
const maxDepth = 3

// The names under the cgroupfs driver and under systemd's, which repeats those of the slices above.
var (
	allPods  = lazy.Regexp(`(^|-)kubepods(\.slice)?$`)
	qosClass = lazy.Regexp(`(^|-)(burstable|besteffort)(\.slice)?$`)
	onePod   = lazy.Regexp(`(?:^|-)pod([0-9a-f_-]+)(?:\.slice)?$`)
)

// Limits reads the memory and PID limits of the cgroups that the kubelet makes for pods.
type Limits struct {
	// memory and pids are the cgroups of all pods, once they are found.
	memory, pids string
}

// Gather finds the Limits of each pod that is yet to start, or has been restarted.
func (co *Limits) Gather(_ context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	wanted := map[string]bool{}
	for _, s := range in.Steps {
		if s.Pod.UID != "" && !s.Deleting && s.MayBeIn(step.RunPodSandbox, step.CreateContainer, step.StartContainer, step.InitContainer, step.PostStartHook) {
			wanted[s.Pod.UID] = true
		}
	}
	for _, pod := range in.Unready {
		if evidence.Restarted(pod) {
			wanted[string(pod.UID)] = true
		}
	}
	if len(wanted) == 0 {
		return nil, nil
	}
	found := co.read(view, wanted)
	return func(to *evidence.Inspection) {
		to.Node.Limits = found
		for i := range to.Steps {
			to.Steps[i].Limits = found[to.Steps[i].Pod.UID]
		}
	}, nil
}

func (co *Limits) read(view *proc.View, wanted map[string]bool) map[string]evidence.Limits {
	if co.memory == "" && co.pids == "" {
		h := view.Hierarchies()
		co.memory, co.pids = findAllPods(h.MemoryRoot()), findAllPods(h.PIDsRoot())
	}
	memory, pids := podDirs(co.memory), podDirs(co.pids)
	found := map[string]evidence.Limits{}
	for uid := range wanted {
		found[uid] = evidence.Limits{Memory: proc.MemoryLimit(memory[uid]), PIDs: proc.PIDLimit(pids[uid])}
	}
	return found
}

// findAllPods takes the shallowest, as any other is that of a node which runs in a container.
func findAllPods(root string) string {
	level := []string{root}
	for range maxDepth {
		var below []string
		for _, dir := range level {
			for _, child := range proc.Subdirs(dir) {
				if allPods().MatchString(path.Base(child)) {
					return child
				}
				below = append(below, child)
			}
		}
		level = below
	}
	return ""
}

// podDirs lists the pods' cgroups by UID.
func podDirs(top string) map[string]string {
	dirs := map[string]string{}
	for queue := proc.Subdirs(top); len(queue) > 0; queue = queue[1:] {
		name := path.Base(queue[0])
		if m := onePod().FindStringSubmatch(name); m != nil {
			dirs[strings.ReplaceAll(m[1], "_", "-")] = queue[0]
		} else if qosClass().MatchString(name) {
			queue = append(queue, proc.Subdirs(queue[0])...)
		}
	}
	return dirs
}

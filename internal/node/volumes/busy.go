package volumes

import (
	"context"
	"maps"
	"path"
	"slices"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	maxPaths, maxUsers = 256, 3
	maxLinks           = 1024 // of one process
)

// Busy finds what keeps a mount from being removed. It compares the text of links and mount tables, and visits no path,
// as a pod can get any into an error.
type Busy struct{}

// wanted is a path, and the daemon that cannot unmount or remove it.
type wanted struct {
	daemon int
	path   string
}

// Gather finds each step's Busy. It follows the collectors of volumes and logs.
func (Busy) Gather(_ context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	found := map[wanted]evidence.Busy{}
	for _, s := range in.Steps {
		for _, w := range wantedBy(s) {
			switch _, searched := found[w]; {
			case searched || len(found) == maxPaths:
			case view.Mounts(w.daemon).Holding(w.path).Point == w.path:
				found[w] = usersOf(view, w)
			default:
				found[w] = copyOf(view, w)
			}
		}
	}
	if len(found) == 0 {
		return nil, nil
	}
	return func(to *evidence.Inspection) {
		for i, s := range to.Steps {
			for _, w := range wantedBy(s) {
				if len(to.Steps[i].Busy.Holders) == 0 {
					to.Steps[i].Busy = found[w]
				}
			}
		}
	}, nil
}

// wantedBy has a deleted pod's mounted volumes, and then each path that an error calls busy.
func wantedBy(s evidence.Snapshot) (paths []wanted) {
	kubelet, runtime := s.Node.Kubelet.PID, s.Node.Host.Runtime.PID
	for _, v := range s.Volumes.Unreleased {
		if v.State == evidence.VolumeMounted {
			paths = append(paths, wanted{kubelet, v.Path})
		}
	}
	for _, q := range s.Quotes {
		if q.Source == evidence.RuntimeLog {
			paths = append(paths, wanted{runtime, q.Busy})
		} else {
			paths = append(paths, wanted{kubelet, q.Busy})
		}
	}
	if !s.Failure.Step.Is(step.Hook) { // a hook's paths are its container's
		paths = append(paths, wanted{runtime, evidence.BusyPath(s.Failure.Error)})
	}
	return slices.DeleteFunc(paths, func(w wanted) bool { return w.path == "" })
}

// usersOf leaves out a process in another mount namespace than the daemon's, as its paths mean other files.
func usersOf(view *proc.View, w wanted) evidence.Busy {
	busy, home := evidence.Busy{Path: safetext.Message(w.path)}, view.Link(w.daemon, "ns/mnt")
	for _, pid := range view.PIDs() {
		if pid == w.daemon || home == "" || view.Link(pid, "ns/mnt") != home || len(busy.Holders) == maxUsers {
			continue
		}
		links := slices.AppendSeq([]string{view.Link(pid, "cwd"), view.Link(pid, "root"), view.Link(pid, "exe")}, maps.Values(view.Descriptors(pid, maxLinks)))
		if slices.ContainsFunc(links, func(link string) bool { return proc.Within(link, w.path) }) {
			busy.Holders = append(busy.Holders, view.Ref(pid))
		}
	}
	return busy
}

// copyOf finds a mount on the same directory under another path, in the daemon's mount namespace before any other.
func copyOf(view *proc.View, w wanted) evidence.Busy {
	entry, seen := view.Mounts(w.daemon).Entry(w.path), map[string]bool{}
	for _, pid := range append([]int{w.daemon}, view.PIDs()...) {
		if namespace := view.Link(pid, "ns/mnt"); !seen[namespace] {
			seen[namespace] = true
			for _, m := range view.Mounts(pid) {
				if path.Base(m.Point) == path.Base(w.path) && view.Mounts(pid).Entry(m.Point) == entry {
					return evidence.Busy{Path: safetext.Message(w.path), Copy: safetext.Message(m.Point), Holders: []evidence.ProcessRef{view.Ref(pid)}}
				}
			}
		}
	}
	return evidence.Busy{}
}

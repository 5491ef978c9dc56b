package volumes

import (
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// walk follows the kubelet's pass over one volume.
type walk struct {
	try.One[position]
	// asked is when an inspection last wanted it.
	asked time.Time
	// tree belongs to the outstanding read, if there is one.
	tree *tree
	// answered is set once the outstanding read has had an answer from the volume.
	answered atomic.Bool

	// proven stays set until the walk ends, so that a slow stretch does not make the cause come and go.
	proven bool
	last   position
	moved  time.Time
}

// walkable returns the pod's fsGroup, and the directories that the kubelet may be applying it to.
func walkable(pod *podDir, s evidence.Subject) (group int64, dirs []*volumeDir) {
	security := s.API.Spec.SecurityContext
	if security == nil || security.FSGroup == nil {
		return 0, nil
	}
	for _, v := range pod.volumes {
		// It never walks an in-tree NFS volume or a read-only one.
		if (v.mounted || v.plugin == emptyDirPlugin) && !writtenByKubelet(v.plugin) && v.plugin != nfsPlugin && !v.readOnly {
			dirs = append(dirs, v)
		}
	}
	return *security.FSGroup, dirs
}

func (co *Collector) startWalks(seen *survey, pod *podDir, s evidence.Subject, now time.Time) []try.Waiter {
	var started []try.Waiter
	group, dirs := walkable(pod, s)
	for _, v := range dirs {
		// A walk begins after the volume is mounted, and begins again under a new kubelet.
		after := latestOf(pod.made, v.published, seen.kubeletStarted)
		w := co.walks[v.path]
		if w == nil || !w.Outstanding() && after.Sub(w.tree.after) > time.Second {
			w = &walk{tree: &tree{root: filepath.Join(seen.root, v.path), group: group, after: after}}
			co.walks[v.path] = w
		}
		if w.asked = now; w.Outstanding() {
			continue
		}
		// Keep off a volume that the kubelet has no more to do with, or wants to unmount.
		if last, _ := w.Latest(); last.finished || s.Deleting && !w.proven && !w.Began().IsZero() && !v.open && last.changed.IsZero() {
			continue
		}
		w.answered.Store(false)
		if w.Start(co.volumePool, func() position {
			return w.tree.locate(co.closed, func() { w.answered.Store(true) })
		}) {
			started = append(started, w)
		}
	}
	return started
}

// readWalks returns the walks under way, and the volumes that have yet to answer.
func (co *Collector) readWalks(pod *podDir, s evidence.Subject, now time.Time) (walks []evidence.OwnershipWalk, silent []evidence.Volume) {
	group, dirs := walkable(pod, s)
	for _, v := range dirs {
		w := co.walks[v.path]
		if w == nil {
			continue
		}
		at, _ := w.Latest()
		// Until it has listed the first directories the kubelet changes nothing, but has them open.
		w.note(at, v.open && !s.Deleting && v.plugin != emptyDirPlugin, now)
		if !w.proven {
			if w.Outstanding() && !w.answered.Load() {
				volume := volumeOf(pod, s, v)
				volume.State, volume.Silent = evidence.VolumeSilent, max(0, now.Sub(w.Began()))
				silent = append(silent, volume)
			}
			continue
		}
		found := evidence.OwnershipWalk{Volume: volumeOf(pod, s, v), Group: group, Share: w.last.share, Idle: now.Sub(w.moved)}
		if spent := w.last.changed.Sub(w.last.first); w.last.share >= 0.01 && spent >= time.Second {
			found.Left = time.Duration(float64(spent) * (1 - w.last.share) / w.last.share)
		}
		walks = append(walks, found)
	}
	return walks, silent
}

func (w *walk) note(at position, open bool, now time.Time) {
	advanced := at.changed.After(w.last.changed)
	switch {
	case at.finished:
		w.proven = false
	case advanced && !w.proven && at.changed.Before(now):
		w.proven, w.moved = true, at.changed
	case advanced, open && at.changed.IsZero():
		// From here on the volume's clock, which may be a server's, is not trusted.
		w.proven, w.moved = true, now
	}
	if advanced {
		w.last = at
	}
}

func latestOf(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

package volumes

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// searchEvery is the least time between two searches, each of which reads the links of all of the node's processes.
	searchEvery = 10 * time.Second
	maxUsers    = 3
	maxLinks    = 1024 // of one process
)

// users has, by a volume's path, the processes that keep its mount busy.
type users struct {
	at     time.Time
	byPath map[string][]evidence.ProcessRef
}

// searchUsers goes by the text of each process's links, and follows none. A process in another mount namespace than
// the kubelet's has other paths, and is not found.
func searchUsers(ctx context.Context, view *proc.View, s *survey) users {
	found := users{at: s.at, byPath: map[string][]evidence.ProcessRef{}}
	home := view.Link(s.kubelet, "ns/mnt")
	for _, pid := range view.PIDs() {
		if ctx.Err() != nil {
			break
		}
		if pid == s.kubelet || home == "" || view.Link(pid, "ns/mnt") != home {
			continue
		}
		links := slices.AppendSeq([]string{view.Link(pid, "cwd"), view.Link(pid, "exe")}, maps.Values(view.Descriptors(pid, maxLinks)))
		for _, link := range links {
			v, _ := s.find(link)
			if v == nil || !proc.Within(link, v.path) {
				continue
			}
			known := found.byPath[v.path]
			if len(known) == maxUsers || len(known) > 0 && known[len(known)-1].PID == pid {
				continue
			}
			if stat, ok := view.Stat(pid); ok {
				found.byPath[v.path] = append(known, evidence.ProcessRef{PID: pid, Name: safetext.Name(stat.Comm)})
			}
		}
	}
	return found
}

// addUsers fills in the Users of the volumes that are still mounted. It searches only if there is one.
func (co *Collector) addUsers(ctx context.Context, view *proc.View, seen *survey, found []evidence.Volumes) {
	var mounted []*evidence.Volume
	for _, volumes := range found {
		for i := range volumes.Unreleased {
			if v := &volumes.Unreleased[i]; v.State == evidence.VolumeMounted {
				mounted = append(mounted, v)
			}
		}
	}
	if len(mounted) == 0 {
		return
	}
	if last, _ := co.users.Latest(); seen.at.Sub(last.at) >= searchEvery &&
		co.users.Start(co.volumePool, func() users { return searchUsers(co.closed, view, seen) }) {
		try.WaitAll(ctx, patience, &co.users)
	}
	if last, _ := co.users.Latest(); seen.at.Sub(last.at) <= staleAfter {
		for _, v := range mounted {
			v.Users = last.byPath[v.Path]
		}
	}
}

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
type users map[string][]evidence.ProcessRef

// searchUsers goes by the text of each process's links, and follows none. A process in another mount namespace than
// the kubelet's has other paths, and is not found.
func searchUsers(ctx context.Context, view *proc.View, s *survey) users {
	found := users{}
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
			known := found[v.path]
			if len(known) == maxUsers || len(known) > 0 && known[len(known)-1].PID == pid {
				continue
			}
			if stat, ok := view.Stat(pid); ok {
				found[v.path] = append(known, evidence.ProcessRef{PID: pid, Name: safetext.Name(stat.Comm)})
			}
		}
	}
	return found
}

// usersOf returns the processes that use a volume which is still mounted. One search serves all volumes.
func (co *Collector) usersOf(ctx context.Context, view *proc.View, seen *survey, path string) []evidence.ProcessRef {
	if time.Since(co.users.Began()) >= searchEvery && co.users.Start(co.volumePool, func() users { return searchUsers(co.closed, view, seen) }) {
		try.WaitAll(ctx, patience, &co.users)
	}
	if last, ended := co.users.Latest(); time.Since(ended) <= staleAfter {
		return last[path]
	}
	return nil
}

package pulls

import (
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// spools has, by its name, each spool that was seen to be the runtime's. Other programs, such as podman, make the same
// directories, and a runtime that is killed leaves its own behind.
type spools map[string]*spool

type spool struct {
	// puller is the runtime's goroutine for it, as last seen.
	puller  evidence.Goroutine
	history history
}

// transfers returns the pulls in flight, oldest first, and the next value of Node.Downloads.
func (known *spools) transfers(node *evidence.Node) (all []*transfer, _ evidence.Downloads) {
	current, offsets := spools{}, []string(nil)
	for _, seen := range node.Host.Spools {
		id := fmt.Sprint("pull/", node.Host.Runtime.PID, "/", seen.Name)
		s, i := (*known)[id], slices.IndexFunc(node.Stacks.Runtime, func(g evidence.Goroutine) bool { return g.Spool == seen.Name })
		if s == nil {
			if i < 0 && !slices.ContainsFunc(seen.Layers, held) && !slices.ContainsFunc(seen.Layers, unpacking) {
				continue
			}
			s = &spool{}
		}
		if current[id] = s; i >= 0 {
			s.puller = node.Stacks.Runtime[i]
		}
		all, offsets = append(all, s.transfer(id, seen)), append(offsets, fmt.Sprint(id, seen.Layers))
	}
	*known = current
	downloads := nextDownloads(node.Downloads, digestOfLines(offsets), node.Now)
	for _, t := range all {
		t.NodeIdle = node.Now.Sub(downloads.Since)
	}
	slices.SortFunc(all, func(a, b *transfer) int { return a.Since.Compare(b.Since) })
	return all, downloads
}

func (s *spool) transfer(id string, seen evidence.Spool) *transfer {
	t := &transfer{Pull: evidence.Pull{ID: id, Since: seen.Began, Layers: seen.Layers, Idle: max(seen.Read.Sub(seen.Written), 0)}}
	if source := sourceOf(s.puller.Image); source.repository != "" {
		t.Image, t.repositories, t.blobs = source.repository, []string{source.repository}, []string{source.digest}
	}
	switch {
	case slices.ContainsFunc(t.Layers, held):
		t.Phase = evidence.PullDownloading
	case slices.ContainsFunc(t.Layers, unpacking):
		t.Phase = evidence.PullUnpacking
	case len(t.Layers) == 0 && s.puller.In("net/http."): // other goroutines ask for the layers
		t.Phase = evidence.PullResolving
	default:
		t.Phase, t.Unseen = evidence.PullUnseen, noDownload
	}
	done, _ := t.Bytes()
	t.Rate = s.history.rate(seen.Began, false, sample{seen.Read, done})
	return t
}

func held(l evidence.Layer) bool { return l.Held }

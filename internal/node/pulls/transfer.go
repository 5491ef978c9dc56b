package pulls

import (
	"cmp"
	"maps"
	"slices"
	"time"

	content "github.com/containerd/containerd/api/services/content/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// rateWindow is long enough to smooth containerd's steps of 1 MiB.
const rateWindow = 30 * time.Second

// transfer is one pull as the runtime sees it, which is without a pod.
type transfer struct {
	evidence.Pull
	// repositories are those that its manifest is known to come from; none until that has arrived.
	repositories []string
	blobs        []string
	// asking counts its downloads that have brought it no byte yet, and receiving those that are under way.
	asking, receiving int
	// moved is when it last received anything.
	moved time.Time

	history *history
	owner   *waiter
}

// history is what earlier inspections saw of a pull.
type history struct {
	samples []sample
	// awaitedSlot is when it was last seen to wait for a download slot, which is no time spent idle.
	awaitedSlot time.Time
	// prepared is when it was last seen to be anything but preparing, or to have gained a snapshot. A snapshotter that
	// fetches layers by itself shows no other progress.
	prepared  time.Time
	snapshots int
}

type sample struct {
	at   time.Time
	done int64
}

// transfer interprets the lease, unless it is not that of a pull.
func (l *lease) transfer(all []*lease, ingests map[string]*content.Status, now time.Time) (*transfer, bool) {
	if l.foreign {
		return nil, false
	}
	t := &transfer{Pull: evidence.Pull{ID: "pull/" + l.id, Since: l.created, Snapshotter: l.snapshotter}, blobs: slices.Sorted(maps.Keys(l.blobs)), history: &l.history}
	moved, resumed, follows := l.created, false, false
	note := func(at time.Time) {
		if at.After(moved) {
			moved = at
		}
	}
	for _, digest := range t.blobs {
		note(l.blobs[digest].GetCreatedAt().AsTime())
		if m := l.manifests[digest]; m != nil {
			leader := l.leader(m, all)
			for _, layer := range leader.layers(m, ingests) {
				layer.Held = layer.Held && leader == l
				follows = follows || leader != l && layer.Unpacking
				t.Layers = append(t.Layers, layer)
			}
			t.repositories = append(t.repositories, repositoriesOf(l.blobs[digest])...)
		}
	}
	for _, ref := range l.ingests {
		ingest := ingests[digestOf(ref)]
		switch {
		case ingest.GetOffset() == 0, ingest.GetUpdatedAt().AsTime().Before(l.created): // an earlier pull left those bytes
			t.asking++
		case ingest.GetOffset() < ingest.GetTotal():
			t.receiving++
		}
	}
	for _, layer := range t.Layers {
		if ingest := ingests[layer.Digest]; ingest != nil {
			note(ingest.GetUpdatedAt().AsTime())
			resumed = resumed || ingest.GetOffset() > 0 && ingest.GetStartedAt().AsTime().Before(l.created)
		}
	}
	slices.Sort(t.repositories)
	if len(t.repositories) == 1 {
		t.Image = t.repositories[0]
	}

	done, total := t.Bytes()
	switch {
	case len(l.manifests) == 0:
		t.Phase = evidence.PullResolving
	case l.preparing(all):
		t.Phase = evidence.PullPreparing
	case t.asking+t.receiving == 0 && !follows && slices.ContainsFunc(t.Layers, unpacking) && !slices.ContainsFunc(t.Layers, evidence.Layer.Partial):
		t.Phase = evidence.PullUnpacking // any other layers are yet to be asked for
	case done < total, t.asking > 0:
		t.Phase = evidence.PullDownloading
	default:
		t.Phase = evidence.PullUnpacking
	}
	t.moved = moved
	note(l.history.awaitedSlot)
	if h := &l.history; t.Phase != evidence.PullPreparing || h.samples != nil && h.snapshots != l.snapshots {
		h.prepared = now
	}
	if l.history.snapshots = l.snapshots; t.Phase == evidence.PullPreparing {
		note(l.history.prepared)
	}
	if follows {
		note(now)
	}
	t.Idle = max(now.Sub(moved), 0)
	t.Rate = l.history.rate(l.created, resumed, sample{now, done})
	return t, true
}

func unpacking(l evidence.Layer) bool { return l.Unpacking }
func held(l evidence.Layer) bool      { return l.Held }

// preparing reports whether the pull knows its layers, and no pull is downloading or unpacking any of them.
func (l *lease) preparing(all []*lease) bool {
	for _, m := range l.manifests {
		busy := func(x layer) bool {
			return x.chain == "" || slices.ContainsFunc(all, func(other *lease) bool { return other.holds(x.Digest) || slices.Contains(other.extracting, x.chain) })
		}
		if len(m.layers) == 0 || slices.ContainsFunc(m.layers, busy) {
			return false
		}
	}
	return len(l.ingests) == 0
}

// first is the first of m's layers that the pull has taken up, or -1. containerd skips those that it has unpacked for
// other images.
func (l *lease) first(m *manifest) int {
	return slices.IndexFunc(m.layers, func(x layer) bool {
		return l.blobs[x.Digest] != nil || slices.Contains(l.extracting, x.chain) || l.holds(x.Digest)
	})
}

// leader is the pull that is at work on m's layers. If that is another, this one waits until they are unpacked.
func (l *lease) leader(m *manifest, all []*lease) *lease {
	if i := slices.IndexFunc(all, func(other *lease) bool { return !other.foreign && other.first(m) >= 0 }); i >= 0 && l.first(m) < 0 {
		return all[i]
	}
	return l
}

// layers returns those of m that the pull has to download or unpack.
func (l *lease) layers(m *manifest, ingests map[string]*content.Status) []evidence.Layer {
	first := l.first(m)
	if first < 0 {
		// It has taken up none, so it waits for the config, or for another pull that is at work on the same layers.
		first = max(slices.IndexFunc(m.layers, func(x layer) bool { return ingests[x.Digest] != nil }), 0)
	}
	var layers []evidence.Layer
	for _, x := range m.layers[first:] {
		found := evidence.Layer{Digest: x.Digest, Size: x.Size, Held: l.holds(x.Digest)}
		if blob := l.blobs[x.Digest]; blob != nil {
			if blob.GetCreatedAt().AsTime().Before(l.created) {
				found.Size = 0 // it was on the node, and only needs unpacking
			}
			// Without chain IDs, any extraction may be this layer's.
			found.Done, found.Unpacking = found.Size, slices.Contains(l.extracting, x.chain) || x.chain == "" && len(l.extracting) > 0
		} else {
			found.Done = min(ingests[x.Digest].GetOffset(), x.Size)
			found.Inherited = found.Done > 0 && ingests[x.Digest].GetUpdatedAt().AsTime().Before(l.created)
		}
		// An image may repeat a layer, which is fetched once.
		if at := slices.IndexFunc(layers, func(seen evidence.Layer) bool { return seen.Digest == x.Digest }); at >= 0 {
			layers[at].Unpacking = layers[at].Unpacking || found.Unpacking
			continue
		}
		layers = append(layers, found)
	}
	return layers
}

func (l *lease) holds(digest string) bool {
	return slices.ContainsFunc(l.ingests, func(ref string) bool { return digestOf(ref) == digest })
}

// rate adds a sample and returns the bytes per second over the window. A pull that did not resume another's
// download began at nothing, so even a first inspection gives a rate.
func (h *history) rate(began time.Time, resumed bool, latest sample) float64 {
	if h.samples == nil && !resumed {
		h.samples = []sample{{at: began}}
	}
	if n := len(h.samples); n > 0 && (h.samples[n-1].done > latest.done || resumed && h.samples[n-1].done == 0) {
		h.samples = h.samples[:0] // the download has started over, or was taken over
	}
	if n := len(h.samples); n == 0 || latest.at.Sub(h.samples[n-1].at) >= time.Second {
		h.samples = append(h.samples, latest)
	}
	for len(h.samples) > 1 && latest.at.Sub(h.samples[1].at) >= rateWindow {
		h.samples = h.samples[1:]
	}
	oldest := h.samples[0]
	if elapsed := latest.at.Sub(oldest.at); elapsed >= time.Second {
		return float64(latest.done-oldest.done) / elapsed.Seconds()
	}
	return 0
}

// A spool is a directory that was seen to be the runtime's. Other programs, such as podman, make the same ones, and a
// runtime that is killed leaves its own behind.
type spool struct {
	// puller is the runtime's goroutine for it, as last seen.
	puller  evidence.Goroutine
	history history
}

// spooled returns the pulls of a runtime that has spools, oldest first.
func (p *Collector) spooled(node *evidence.Node) (all []*transfer) {
	known := p.spools
	p.spools = map[string]*spool{}
	for _, seen := range node.Host.Spools {
		i := slices.IndexFunc(node.Stacks.Runtime, func(g evidence.Goroutine) bool { return g.Spool == seen.ID })
		inUse := i >= 0 || slices.ContainsFunc(seen.Layers, held) || slices.ContainsFunc(seen.Layers, unpacking)
		if !inUse && (known[seen.ID] == nil || seen.Since.Before(node.Host.Runtime.Started)) {
			continue
		}
		s := cmp.Or(known[seen.ID], &spool{})
		if p.spools[seen.ID] = s; i >= 0 {
			s.puller = node.Stacks.Runtime[i]
		}
		all = append(all, s.transfer(seen, node.Now))
	}
	slices.SortFunc(all, func(a, b *transfer) int { return a.Since.Compare(b.Since) })
	return all
}

func (s *spool) transfer(seen evidence.Pull, now time.Time) *transfer {
	seen.NodeIdle = seen.Idle // such pulls share no download slots
	t := &transfer{Pull: seen}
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
	t.Rate = s.history.rate(seen.Since, false, sample{now, done})
	return t
}

package pulls

import (
	"cmp"
	"context"
	"crypto/sha256"
	_ "crypto/sha256" // digests are computed with whichever hashes are linked in
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	content "github.com/containerd/containerd/api/services/content/v1"
	leases "github.com/containerd/containerd/api/services/leases/v1"
	"github.com/opencontainers/image-spec/identity"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// A pull's lease expires, unlike the one that each sandbox has.
	expiringLeases = `labels."containerd.io/gc.expire"`
	sourceLabel    = "containerd.io/distribution.source."
	// containerd puts this label on a manifest once it has parsed it.
	configLabel = "containerd.io/gc.ref.content.config"

	// maxLeases is far more pulls than a node runs at once.
	maxLeases = 256
	// maxDocument is the largest manifest or image config that is read.
	maxDocument = 4 << 20
)

// store reads containerd's leases and content, and remembers enough to tell what has moved.
type store struct {
	leases map[string]*lease
	// downloads is the previous inspection's value, until a read succeeds.
	downloads evidence.Downloads

	last     []*transfer
	lastRead time.Time
	// failure is why the latest read failed, even if last stood in for it.
	failure error
}

// lease is what containerd holds for one pull.
type lease struct {
	id      string
	created time.Time
	// blobs are complete, and ingests are the refs of those being downloaded.
	blobs   map[string]*content.Info
	ingests []string
	// extracting has the chain IDs of the layers whose turn it is to be unpacked.
	extracting []string
	// snapshots counts the layers that snapshotter has for it.
	snapshots   int
	snapshotter string
	// manifests has the layers of each manifest among blobs, by its digest.
	manifests map[string]*manifest

	// foreign is set when it holds the snapshot of a container, so that it is no pull.
	foreign bool

	history history
}

// transfers returns the pulls in flight, oldest first.
func (s *store) transfers(ctx context.Context, conn grpc.ClientConnInterface, socket string, now time.Time) ([]*transfer, error) {
	ctx = metadata.AppendToOutgoingContext(ctx, "containerd-namespace", "k8s.io")
	held, ingests, err := s.read(ctx, conn, socket)
	if status.Code(err) == codes.Unimplemented {
		return nil, errors.New("the runtime does not show the progress of a pull")
	}
	switch s.failure = err; {
	case err != nil && now.Sub(s.lastRead) > staleAfter:
		return nil, fmt.Errorf("containerd's content store cannot be read: %s", status.Convert(err).Message())
	case err != nil:
		for _, t := range s.last {
			t.owner, t.NodeIdle = nil, 0
		}
		return s.last, nil
	}

	s.downloads = nextDownloads(s.downloads, fingerprint(held, ingests), now)
	s.last, s.lastRead = nil, now
	for _, l := range held {
		if t, ok := l.transfer(held, ingests, now); ok {
			t.NodeIdle = now.Sub(s.downloads.Since)
			s.last = append(s.last, t)
		}
	}
	return s.last, nil
}

// read returns the leases that may be pulls, oldest first, and all of the node's downloads by digest.
func (s *store) read(ctx context.Context, conn grpc.ClientConnInterface, socket string) ([]*lease, map[string]*content.Status, error) {
	leaseService, contentService := leases.NewLeasesClient(conn), content.NewContentClient(conn)
	listed, err := leaseService.List(ctx, &leases.ListRequest{Filters: []string{expiringLeases}})
	if err != nil {
		return nil, nil, err
	}
	// The leases of pulls that died with an earlier containerd stay for a day. Each containerd makes its socket anew.
	var started time.Time
	if info, err := os.Stat(socket); err == nil {
		started = info.ModTime()
	}
	var held []*lease
	for _, listed := range listed.GetLeases() {
		l := cmp.Or(s.leases[listed.GetID()], &lease{id: listed.GetID(), created: listed.GetCreatedAt().AsTime(), blobs: map[string]*content.Info{}, manifests: map[string]*manifest{}})
		if !l.created.Before(started) {
			held = append(held, l)
		}
	}
	if len(held) > maxLeases {
		return nil, nil, fmt.Errorf("it has more than %d temporary leases", maxLeases)
	}
	slices.SortFunc(held, func(a, b *lease) int { return a.created.Compare(b.created) })
	s.leases = make(map[string]*lease, len(held))
	for _, l := range held {
		s.leases[l.id] = l
	}
	if len(held) == 0 {
		return nil, nil, nil
	}

	// Downloads are read before leases, so that one which ends in between is seen twice rather than not at all.
	statuses, err := contentService.ListStatuses(ctx, &content.ListStatusesRequest{})
	if err != nil {
		return nil, nil, err
	}
	ingests := map[string]*content.Status{}
	for _, ingest := range statuses.GetStatuses() {
		ingests[digestOf(ingest.GetRef())] = ingest
	}
	var alive []*lease
	for _, l := range held {
		switch err := l.read(ctx, leaseService, contentService); {
		case err == nil:
			alive = append(alive, l)
		case status.Code(err) != codes.NotFound:
			return nil, nil, err
		}
	}
	return alive, ingests, nil
}

func (l *lease) read(ctx context.Context, leaseService leases.LeasesClient, contentService content.ContentClient) error {
	reply, err := leaseService.ListResources(ctx, &leases.ListResourcesRequest{ID: l.id})
	if err != nil {
		return err
	}
	l.ingests, l.extracting, l.snapshots, l.foreign = nil, nil, 0, false
	for _, resource := range reply.GetResources() {
		id := resource.GetID()
		switch kind, name, _ := strings.Cut(resource.GetType(), "/"); kind {
		case "ingests":
			l.ingests = append(l.ingests, id)
		case "snapshots":
			l.snapshots, l.snapshotter = l.snapshots+1, safetext.Name(name)
			if key, chain, ok := strings.Cut(id, " "); ok && strings.HasPrefix(key, "extract-") {
				l.extracting = append(l.extracting, chain)
			} else if !strings.Contains(id, ":") {
				l.foreign = true
			}
		case "content":
			// Labels follow a blob by a moment, so they are read until a manifest has turned up.
			if l.blobs[id] != nil && len(l.manifests) > 0 && len(repositoriesOf(l.blobs[id])) > 0 {
				continue
			}
			info, err := contentService.Info(ctx, &content.InfoRequest{Digest: id})
			if err == nil {
				l.blobs[id] = info.GetInfo()
			} else if status.Code(err) != codes.NotFound {
				return err
			}
		}
	}
	return l.readManifests(ctx, contentService)
}

// readManifests parses each manifest and config once. One that cannot be parsed is left empty: containerd is about
// to fail the pull over it.
func (l *lease) readManifests(ctx context.Context, contentService content.ContentClient) error {
	for digest, info := range l.blobs {
		config := info.GetLabels()[configLabel]
		if config == "" {
			continue
		}
		m := l.manifests[digest]
		if m == nil {
			document, err := readBlob(ctx, contentService, info)
			if err != nil {
				return err
			}
			m = parseManifest(document)
			l.manifests[digest] = m
		}
		if !m.configured && l.blobs[config] != nil {
			document, err := readBlob(ctx, contentService, l.blobs[config])
			if err != nil {
				return err
			}
			m.configure(document)
		}
	}
	return nil
}

// readBlob returns nothing for a blob past maxDocument.
func readBlob(ctx context.Context, contentService content.ContentClient, info *content.Info) ([]byte, error) {
	if info.GetSize() > maxDocument {
		return nil, nil
	}
	stream, err := contentService.Read(ctx, &content.ReadContentRequest{Digest: info.GetDigest(), Size: info.GetSize()})
	if err != nil {
		return nil, err
	}
	var blob []byte
	part, err := stream.Recv()
	for ; err == nil; part, err = stream.Recv() {
		blob = append(blob, part.GetData()...)
	}
	if errors.Is(err, io.EOF) {
		return blob, nil
	}
	return nil, err
}

// digestOf takes the digest from a ref such as "layer-sha256:…" or "layer-name@sha256:…".
func digestOf(ref string) string { return ref[strings.LastIndexAny(ref, "-@")+1:] }

func repositoriesOf(info *content.Info) []string {
	var repositories []string
	for label, paths := range info.GetLabels() {
		if host, ok := strings.CutPrefix(label, sourceLabel); ok {
			for path := range strings.SplitSeq(paths, ",") {
				repositories = append(repositories, host+"/"+path)
			}
		}
	}
	return repositories
}

// fingerprint changes when a download begins, moves, ends or passes to another pull, and when a pull goes on to unpack
// another layer.
func fingerprint(held []*lease, ingests map[string]*content.Status) string {
	var lines []string
	for _, l := range held {
		for _, ref := range l.ingests {
			lines = append(lines, fmt.Sprintf("%q downloads %q", l.id, ref))
		}
		for _, chain := range l.extracting {
			lines = append(lines, fmt.Sprintf("%q unpacks %q", l.id, chain))
		}
	}
	for _, ingest := range ingests {
		lines = append(lines, fmt.Sprintf("%q is at %d", ingest.GetRef(), ingest.GetOffset()))
	}
	slices.Sort(lines)
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(strings.Join(lines, "\n"))))
}

// nextDownloads follows the previous inspection's value with this one's. Counting from an inspection, rather than from
// containerd's timestamps, keeps a step of the wall clock from passing for a stall.
func nextDownloads(previous evidence.Downloads, fingerprint string, now time.Time) evidence.Downloads {
	next := evidence.Downloads{Fingerprint: fingerprint, Since: now}
	if previous.Fingerprint == fingerprint && previous.Since.Before(now) {
		// This puts a time that was read from JSON back on the monotonic clock.
		next.Since = now.Add(previous.Since.Sub(now))
	}
	return next
}

const (
	// maxLayers is far more than any snapshotter can stack.
	maxLayers = 1024
	// maxLayerSize keeps the sum of the sizes that a manifest claims from overflowing.
	maxLayerSize = 1 << 44
)

// manifest is the layers of an image, lowest first.
type manifest struct {
	layers     []layer
	configured bool
}

type layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
	// chain names the snapshot that the layer is unpacked into. It comes from the image's config.
	chain string
}

// parseManifest returns an empty manifest for a document that is none, or that is past the limits.
func parseManifest(document []byte) *manifest {
	var parsed struct {
		Layers []layer `json:"layers"`
	}
	badSize := func(l layer) bool { return l.Size < 0 || l.Size > maxLayerSize }
	if json.Unmarshal(document, &parsed) != nil || len(parsed.Layers) > maxLayers || slices.ContainsFunc(parsed.Layers, badSize) {
		return &manifest{}
	}
	return &manifest{layers: parsed.Layers}
}

// configure takes the layers' chain IDs from the image's config, and nothing else: it also holds the environment.
func (m *manifest) configure(document []byte) {
	m.configured = true
	var parsed struct {
		RootFS oci.RootFS `json:"rootfs"`
	}
	if json.Unmarshal(document, &parsed) != nil || len(parsed.RootFS.DiffIDs) != len(m.layers) {
		return
	}
	for i, chain := range identity.ChainIDs(parsed.RootFS.DiffIDs) {
		m.layers[i].chain = chain.String()
	}
}

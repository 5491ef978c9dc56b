package pulls

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	content "github.com/containerd/containerd/api/services/content/v1"
	leases "github.com/containerd/containerd/api/services/leases/v1"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const mib = 1 << 20

// containerd keeps leases and content the way the real one does during a pull, on a clock of its own.
type containerd struct {
	socket string
	now    time.Time

	mu      sync.Mutex
	calls   int
	hang    bool
	pulls   []*fakePull
	infos   map[string]*content.Info
	data    map[string][]byte
	ingests map[string]*content.Status
	images  []*cri.Image
}

type fakePull struct {
	c         *containerd
	lease     *leases.Lease
	resources []*leases.Resource
	layers    []oci.Descriptor
	chains    []digest.Digest
}

func newContainerd(t testing.TB) *containerd {
	t.Helper()
	dir, err := os.MkdirTemp("", "pulls") // a test's own directory may be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	c := &containerd{
		socket: filepath.Join(dir, "c.sock"), now: time.Now().Add(time.Hour),
		infos: map[string]*content.Info{}, data: map[string][]byte{}, ingests: map[string]*content.Status{},
	}
	listener, err := net.Listen("unix", c.socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.calls++
		if c.hang {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return handle(ctx, req)
	}))
	leases.RegisterLeasesServer(server, leaseService{c: c})
	content.RegisterContentServer(server, contentService{c: c})
	cri.RegisterImageServiceServer(server, imageService{c: c})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		server.Stop()
		_ = os.RemoveAll(dir)
	})
	return c
}

func (c *containerd) change(do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do()
}

func (c *containerd) pass(d time.Duration) { c.now = c.now.Add(d) }

// begin starts a pull a moment from now.
func (c *containerd) begin() *fakePull {
	c.pass(time.Millisecond)
	p := &fakePull{c: c, lease: &leases.Lease{ID: fmt.Sprint(c.now.UnixNano()), CreatedAt: timestamppb.New(c.now)}}
	c.change(func() { c.pulls = append(c.pulls, p) })
	c.pass(time.Millisecond)
	return p
}

func (p *fakePull) end() {
	p.c.change(func() { p.c.pulls = slices.DeleteFunc(p.c.pulls, func(other *fakePull) bool { return other == p }) })
}

// resolve stores a manifest and a config. Layers of one size are the same layer.
func (p *fakePull) resolve(repository string, sizes ...int64) *fakePull {
	var config oci.Image
	for _, size := range sizes {
		p.layers = append(p.layers, oci.Descriptor{Digest: digest.FromString(fmt.Sprint(size)), Size: size})
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest.FromString(fmt.Sprint("diff", size)))
	}
	p.chains = identity.ChainIDs(slices.Clone(config.RootFS.DiffIDs))
	configText, _ := json.Marshal(config)
	manifestText, _ := json.Marshal(oci.Manifest{Layers: p.layers})
	host, path, _ := strings.Cut(repository, "/")
	p.c.change(func() {
		p.store(digest.FromBytes(configText), configText, map[string]string{sourceLabel + host: path})
		p.store(digest.FromBytes(manifestText), manifestText, map[string]string{sourceLabel + host: path, configLabel: digest.FromBytes(configText).String()})
	})
	return p
}

func (p *fakePull) store(d digest.Digest, data []byte, labels map[string]string) {
	if p.c.infos[d.String()] == nil {
		p.c.infos[d.String()] = &content.Info{Digest: d.String(), Size: int64(len(data)), Labels: labels, CreatedAt: timestamppb.New(p.c.now)}
		p.c.data[d.String()] = data
	}
	p.resources = append(p.resources, &leases.Resource{Type: "content", ID: d.String()})
}

// receive brings a layer's download to an offset.
func (p *fakePull) receive(layer int, offset int64) *fakePull {
	ref := "layer-" + p.layers[layer].Digest.String()
	p.c.change(func() {
		started := timestamppb.New(p.c.now)
		if old := p.c.ingests[ref]; old != nil {
			started = old.StartedAt
		}
		p.c.ingests[ref] = &content.Status{Ref: ref, Offset: offset, Total: p.layers[layer].Size, StartedAt: started, UpdatedAt: timestamppb.New(p.c.now)}
		p.drop(ref)
		p.resources = append(p.resources, &leases.Resource{Type: "ingests", ID: ref})
	})
	return p
}

func (p *fakePull) complete(layer int) *fakePull {
	ref := "layer-" + p.layers[layer].Digest.String()
	p.c.change(func() {
		delete(p.c.ingests, ref)
		p.drop(ref)
		p.store(p.layers[layer].Digest, nil, nil)
	})
	return p
}

// extract makes it a layer's turn to be unpacked, which comes before its download ends.
func (p *fakePull) extract(layer int) *fakePull {
	p.c.change(func() {
		p.drop("extract-")
		p.resources = append(p.resources, &leases.Resource{Type: "snapshots/overlayfs", ID: "extract-1-abcd " + p.chains[layer].String()})
	})
	return p
}

func (p *fakePull) drop(prefix string) {
	p.resources = slices.DeleteFunc(slices.Clone(p.resources), func(r *leases.Resource) bool { return strings.HasPrefix(r.ID, prefix) })
}

type leaseService struct {
	leases.UnimplementedLeasesServer
	c *containerd
}

func (s leaseService) List(context.Context, *leases.ListRequest) (*leases.ListResponse, error) {
	reply := &leases.ListResponse{}
	for _, p := range s.c.pulls {
		reply.Leases = append(reply.Leases, p.lease)
	}
	return reply, nil
}

func (s leaseService) ListResources(_ context.Context, req *leases.ListResourcesRequest) (*leases.ListResourcesResponse, error) {
	for _, p := range s.c.pulls {
		if p.lease.ID == req.ID {
			return &leases.ListResourcesResponse{Resources: p.resources}, nil
		}
	}
	return nil, status.Error(codes.NotFound, "no such lease")
}

type contentService struct {
	content.UnimplementedContentServer
	c *containerd
}

func (s contentService) Info(_ context.Context, req *content.InfoRequest) (*content.InfoResponse, error) {
	return &content.InfoResponse{Info: s.c.infos[req.Digest]}, nil
}

func (s contentService) ListStatuses(context.Context, *content.ListStatusesRequest) (*content.ListStatusesResponse, error) {
	reply := &content.ListStatusesResponse{}
	for _, ingest := range s.c.ingests {
		reply.Statuses = append(reply.Statuses, ingest)
	}
	return reply, nil
}

func (s contentService) Read(req *content.ReadContentRequest, stream content.Content_ReadServer) error {
	var data []byte
	s.c.change(func() { data = s.c.data[req.Digest] })
	return stream.Send(&content.ReadContentResponse{Data: data})
}

type imageService struct {
	cri.UnimplementedImageServiceServer
	c *containerd
}

func (s imageService) ImageStatus(_ context.Context, req *cri.ImageStatusRequest) (*cri.ImageStatusResponse, error) {
	for _, image := range s.c.images {
		if slices.Contains(image.RepoTags, req.Image.Image) {
			return &cri.ImageStatusResponse{Image: image}, nil
		}
	}
	return &cri.ImageStatusResponse{}, nil
}

func (s imageService) ListImages(context.Context, *cri.ListImagesRequest) (*cri.ListImagesResponse, error) {
	return &cri.ListImagesResponse{Images: s.c.images}, nil
}

// Package snapshotters asks containerd which of its snapshotters are programs of their own. It makes no call to those.
package snapshotters

import (
	"context"
	"path"
	"slices"
	"time"

	introspection "github.com/containerd/containerd/api/services/introspection/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	pluginType = "io.containerd.snapshotter.v1"
	maxReply   = 1 << 20
	// askEvery is how long an answer stands. It changes only when containerd restarts.
	askEvery = 10 * time.Second
)

// Collector finds containerd's proxy snapshotters. It is not safe for concurrent use.
type Collector struct {
	conn    *grpc.ClientConn
	plugins []evidence.Plugin
	asked   time.Time
}

// New returns a collector for the runtime at that socket, which need not be there, nor be containerd.
func New(endpoint string) (*Collector, error) {
	conn, err := socket.GRPC(endpoint, 5*time.Second, maxReply)
	return &Collector{conn: conn}, err
}

// Close ends its connection.
func (p *Collector) Close() { _ = p.conn.Close() }

// Gather adds to Node.Plugins. While containerd does not answer, its last answer stands.
func (p *Collector) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !slices.ContainsFunc(in.Steps, func(s evidence.Snapshot) bool { return !s.SkipCostlyCollectors }) {
		return nil, nil
	}
	if time.Since(p.asked) >= askEvery {
		var plugins []evidence.Plugin
		if plugins, err = p.ask(ctx); err == nil || status.Code(err) == codes.Unimplemented {
			p.plugins, p.asked, err = plugins, time.Now(), nil
		}
	}
	plugins := p.plugins
	return func(to *evidence.Inspection) { to.Node.Plugins = append(to.Node.Plugins, plugins...) }, err
}

func (p *Collector) ask(ctx context.Context) (plugins []evidence.Plugin, err error) {
	listed, err := introspection.NewIntrospectionClient(p.conn).Plugins(ctx, &introspection.PluginsRequest{Filters: []string{"type==" + pluginType}})
	if err != nil {
		return nil, err
	}
	proxies := slices.DeleteFunc(listed.GetPlugins(), func(p *introspection.Plugin) bool { return p.GetExports()["address"] == "" })
	if len(proxies) == 0 {
		return nil, nil
	}
	// containerd answers this from its cache, with the default snapshotter's directory first.
	filesystems, err := cri.NewImageServiceClient(p.conn).ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	if err != nil {
		return nil, err
	}
	var folder string
	if all := filesystems.GetImageFilesystems(); len(all) > 0 {
		folder = all[0].GetFsId().GetMountpoint()
	}
	for _, proxy := range proxies {
		address := socket.Path(proxy.GetExports()["address"])
		pid, _ := socket.Listener(ctx, address)
		if pid == 1 {
			pid = 0 // systemd only listens in a service's stead
		}
		plugins = append(plugins, evidence.Plugin{
			Kind: evidence.Snapshotter, Name: safetext.Name(proxy.GetID()), Socket: safetext.Message(address), PID: pid,
			Default: folder != "" && (path.Base(folder) == pluginType+"."+proxy.GetID() || folder == proxy.GetExports()["root"]),
		})
	}
	return plugins, nil
}

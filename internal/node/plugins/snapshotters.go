package plugins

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
	snapshotterType = "io.containerd.snapshotter.v1"
	maxReply        = 1 << 20
	// askEvery is how long an answer stands. It changes only when containerd restarts.
	askEvery = 10 * time.Second
)

// Snapshotters asks containerd which of its snapshotters are programs of their own. It makes no call to those.
type Snapshotters struct {
	conn    *grpc.ClientConn
	plugins []evidence.Plugin
	asked   time.Time
}

// NewSnapshotters returns a collector for the runtime at that socket, which need not be there, nor be containerd.
func NewSnapshotters(endpoint string) *Snapshotters {
	return &Snapshotters{conn: socket.GRPC(endpoint, 5*time.Second, maxReply)}
}

// Close ends its connection.
func (co *Snapshotters) Close() { _ = co.conn.Close() }

// Gather adds to Node.Plugins. While containerd does not answer, its last answer stands.
func (co *Snapshotters) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	if !in.NeedsExplaining() {
		return nil, nil
	}
	if time.Since(co.asked) >= askEvery {
		var plugins []evidence.Plugin
		if plugins, err = co.ask(ctx); err == nil || status.Code(err) == codes.Unimplemented {
			co.plugins, co.asked, err = plugins, time.Now(), nil
		}
	}
	return adding(co.plugins), err
}

func (co *Snapshotters) ask(ctx context.Context) (plugins []evidence.Plugin, err error) {
	listed, err := introspection.NewIntrospectionClient(co.conn).Plugins(ctx, &introspection.PluginsRequest{Filters: []string{"type==" + snapshotterType}})
	if err != nil {
		return nil, err
	}
	proxies := slices.DeleteFunc(listed.GetPlugins(), func(s *introspection.Plugin) bool { return s.GetExports()["address"] == "" })
	if len(proxies) == 0 {
		return nil, nil
	}
	// containerd answers this from its cache, with the default snapshotter's directory first.
	filesystems, err := cri.NewImageServiceClient(co.conn).ImageFsInfo(ctx, &cri.ImageFsInfoRequest{})
	if err != nil {
		return nil, err
	}
	var dir string
	if all := filesystems.GetImageFilesystems(); len(all) > 0 {
		dir = all[0].GetFsId().GetMountpoint()
	}
	for _, proxy := range proxies {
		address := socket.Path(proxy.GetExports()["address"])
		pid, _ := socket.Listener(ctx, address)
		if pid == 1 {
			pid = 0 // systemd only listens in a service's stead
		}
		plugins = append(plugins, evidence.Plugin{
			Kind: evidence.Snapshotter, Name: safetext.Name(proxy.GetID()), Socket: safetext.Message(address), PID: pid,
			Default: dir != "" && (path.Base(dir) == snapshotterType+"."+proxy.GetID() || dir == proxy.GetExports()["root"]),
		})
	}
	return plugins, nil
}

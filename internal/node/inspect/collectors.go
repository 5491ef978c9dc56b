package inspect

import (
	"cmp"
	"context"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/goroutines"
	"github.com/crilens/crilens/internal/node/host"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/logs"
	"github.com/crilens/crilens/internal/node/plugins"
	"github.com/crilens/crilens/internal/node/pulls"
	"github.com/crilens/crilens/internal/node/resources"
	"github.com/crilens/crilens/internal/node/volumes"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// Each stage has a part of the inspection's time.
const (
	listLimit, stackLimit = 400 * time.Millisecond, 500 * time.Millisecond
	readLimit             = (evidence.InspectionLimit - listLimit - stackLimit) / 2
)

// searchGap spaces the collectors that search all processes, or connect to each plugin.
const searchGap = 5 * time.Second

// Stages has all the collectors. The first stage lists what the node should have, the second reads how that is doing, and
// the third looks into the processes that the second has found. The last needs their stacks to tell whose a pull is,
// and the logs for the paths that are busy.
// What a collector has left outstanding ends with ctx.
func Stages(ctx context.Context, cfg *config.Config, api volumes.API, nodeLease kubelet.LeaseLookup) []Stage {
	return []Stage{
		{listLimit, []Named{
			{"runtime", cri.New(cfg.RuntimeEndpoint)},
			{"snapshotters", plugins.NewSnapshotters(cfg.RuntimeEndpoint)},
			{"nri", inBackground(searchGap, &plugins.NRI{Endpoint: cfg.RuntimeEndpoint})},
			{"lease", &kubelet.LeaseCollector{Lookup: nodeLease}},
			{"credential-providers", inBackground(0, &plugins.Credentials{})},
			{"device-plugins", inBackground(2*searchGap, plugins.Devices{})},
			{"claims", volumes.NewClaims(api)},
			{"drivers", inBackground(0, &plugins.Drivers{})},
		}},
		{readLimit, []Named{
			{"processes", host.New(ctx)},
			{"ports", host.NewPorts()},
			{"volumes", volumes.New(ctx)},
			{"limits", inBackground(0, &resources.Limits{})},
			{"systemd", host.NewSystemd(ctx)},
		}},
		{stackLimit, []Named{
			{"goroutines", goroutines.New(cfg.Probes.Goroutines)},
			{"resources", resources.New()},
			{"logs", logs.New(cfg.Probes.Logs)},
		}},
		{readLimit, []Named{
			{"pulls", pulls.New(cfg.RuntimeEndpoint, cmp.Or(cfg.ImageEndpoint, cfg.RuntimeEndpoint))},
			{"busy-mounts", inBackground(searchGap, volumes.Busy{})},
		}},
	}
}

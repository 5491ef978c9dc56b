package inspect

import (
	"cmp"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/probe/claims"
	"github.com/crilens/crilens/internal/probe/credentials"
	"github.com/crilens/crilens/internal/probe/cri"
	"github.com/crilens/crilens/internal/probe/dbus"
	"github.com/crilens/crilens/internal/probe/devices"
	"github.com/crilens/crilens/internal/probe/drivers"
	"github.com/crilens/crilens/internal/probe/goroutines"
	"github.com/crilens/crilens/internal/probe/host"
	"github.com/crilens/crilens/internal/probe/lease"
	"github.com/crilens/crilens/internal/probe/limits"
	"github.com/crilens/crilens/internal/probe/nri"
	"github.com/crilens/crilens/internal/probe/ports"
	"github.com/crilens/crilens/internal/probe/pulls"
	"github.com/crilens/crilens/internal/probe/resources"
	"github.com/crilens/crilens/internal/probe/snapshotters"
	"github.com/crilens/crilens/internal/probe/volumes"
)

const listLimit, readLimit, stackLimit = 400 * time.Millisecond, 700 * time.Millisecond, 500 * time.Millisecond

// Stages has all the probes. The first stage lists what the node should have, the second reads how that is doing, and
// the third looks into the processes that the second has found. The last needs their stacks to tell whose a pull is.
func Stages(cfg *config.Config, api claims.API, nodeLease lease.Lookup) ([]Stage, error) {
	runtime, err := cri.New(cfg.RuntimeEndpoint)
	if err != nil {
		return nil, err
	}
	proxies, err := snapshotters.New(cfg.RuntimeEndpoint)
	if err != nil {
		return nil, err
	}
	return []Stage{
		{listLimit, []Named{
			{"runtime", runtime},
			{"snapshotters", proxies},
			{"nri", nri.New(cfg.RuntimeEndpoint)},
			{"lease", lease.New(nodeLease)},
			{"credential-providers", credentials.New()},
			{"device-plugins", devices.New(devices.Folder)},
			{"claims", claims.New(api)},
			{"drivers", drivers.New()},
		}},
		{readLimit, []Named{
			{"processes", host.New()},
			{"ports", ports.New()},
			{"volumes", volumes.New()},
			{"limits", limits.New()},
			{"systemd", dbus.New()},
		}},
		{stackLimit, []Named{
			{"goroutines", goroutines.New(cfg.Probes.Goroutines)},
			{"resources", resources.New()},
		}},
		{readLimit, []Named{{"pulls", pulls.New(cmp.Or(cfg.ImageEndpoint, cfg.RuntimeEndpoint))}}},
	}, nil
}

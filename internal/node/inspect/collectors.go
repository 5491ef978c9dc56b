package inspect

import (
	"cmp"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/claims"
	"github.com/crilens/crilens/internal/node/credentials"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/dbus"
	"github.com/crilens/crilens/internal/node/devices"
	"github.com/crilens/crilens/internal/node/drivers"
	"github.com/crilens/crilens/internal/node/goroutines"
	"github.com/crilens/crilens/internal/node/host"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/limits"
	"github.com/crilens/crilens/internal/node/nri"
	"github.com/crilens/crilens/internal/node/ports"
	"github.com/crilens/crilens/internal/node/pulls"
	"github.com/crilens/crilens/internal/node/resources"
	"github.com/crilens/crilens/internal/node/snapshotters"
	"github.com/crilens/crilens/internal/node/volumes"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// Each stage has a part of the inspection's time.
const (
	listLimit, stackLimit = 400 * time.Millisecond, 500 * time.Millisecond
	readLimit             = (evidence.InspectionLimit - listLimit - stackLimit) / 2
)

// Stages has all the collectors. The first stage lists what the node should have, the second reads how that is doing, and
// the third looks into the processes that the second has found. The last needs their stacks to tell whose a pull is.
func Stages(cfg *config.Config, api claims.API, nodeLease kubelet.LeaseLookup) ([]Stage, error) {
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
			{"lease", kubelet.NewLeaseCollector(nodeLease)},
			{"credential-providers", credentials.New()},
			{"device-plugins", devices.New(devices.Dir)},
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

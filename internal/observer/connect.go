package observer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/kubelet"
)

// retireLimit is within the time that the units have to stop.
const retireLimit = 10 * time.Second

// Connect returns a client of the API server with the credentials that an observer would use. It makes no request.
func Connect(cfg *config.Config, process kubelet.Process) (*kube.Client, error) {
	id, err := identity(cfg, process)
	if err != nil {
		return nil, err
	}
	return kube.Connect(id)
}

// Retire removes the conditions of the node and its pods, for when crilens is taken out of service. Its error says
// what may be left, and what to run. ofUnit gives the settings of a kubelet that is stopped.
func Retire(ctx context.Context, cfg *config.Config, ofUnit func() kubelet.Settings) error {
	ctx, cancel := context.WithTimeout(ctx, retireLimit)
	defer cancel()
	process, err := kubelet.Find()
	if err != nil {
		process.Settings = ofUnit()
	} else if process.Kubeconfig == "" && cfg.Kubeconfig == "" {
		return nil // with no API server there is no condition
	}
	client, err := Connect(cfg, process)
	if err == nil {
		err = errors.Join(client.RemoveCondition(ctx, kube.RuntimeStalled), client.ClearPodStuck(ctx))
	}
	if err != nil {
		return fmt.Errorf("the node and its pods may keep the conditions %s and %s: %w\n"+
			`To remove them, run "crilens retire" on the node once the API server answers, with --kubeconfig if no kubelet runs; `+
			"or upgrade the chart with uninstall=true", kube.RuntimeStalled, kube.PodStuck, err)
	}
	return nil
}

// Package drivers finds the CSI and DRA drivers that have registered with the kubelet, and the resource claims that the
// kubelet has recorded. Its only call is GetInfo, with which the kubelet too learns a driver's name.
package drivers

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
)

// staleAfter is how long a survey stands in for a later one that has not ended.
const staleAfter = 15 * time.Second

// Collector has at most one survey outstanding. Only BlockedSince is safe for concurrent use.
type Collector struct {
	pool   *try.Pool
	survey try.One[survey]
	// registry belongs to the outstanding survey.
	registry registry
}

type survey struct {
	evidence.Drivers
	plugins []evidence.Plugin
	claims  map[string][]evidence.DeviceClaim // by pod UID
	err     error
}

// New returns a Collector for the node that it runs on.
func New() *Collector {
	return &Collector{pool: try.NewPool(1)}
}

// BlockedSince returns when the outstanding survey began; zero if there is none.
func (p *Collector) BlockedSince() time.Time { return try.Oldest(p.pool) }

// Gather adds to Node.Plugins, and finds Node.Drivers and each step's Recorded.
func (p *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet := in.Node.Kubelet
	if kubelet.PID == 0 || kubelet.RootDir == "" || !slices.ContainsFunc(in.Steps, mayNeedDriver) {
		return nil, nil
	}
	p.survey.Start(p.pool, func() (s survey) {
		root := view.Path(kubelet.PID, "root")
		s.plugins, s.Registry = p.registry.list(view, root, kubelet.RootDir)
		s.Checkpoint = filepath.Join(kubelet.RootDir, "dra_manager_state")
		s.claims, s.err = readCheckpoint(filepath.Join(root, s.Checkpoint))
		return s
	})
	p.survey.Wait(ctx)
	seen, at := p.survey.Latest()
	if time.Since(at) > staleAfter {
		return nil, errors.New("the kubelet's drivers were not listed in time")
	}
	return func(to *evidence.Inspection) {
		to.Node.Plugins, to.Node.Drivers = append(to.Node.Plugins, seen.plugins...), seen.Drivers
		for i := range to.Steps {
			to.Steps[i].Recorded = seen.claims[to.Steps[i].Pod.UID]
		}
	}, seen.err
}

func mayNeedDriver(s evidence.Snapshot) bool {
	switch {
	case s.SkipCostlyCollectors || s.Step != step.VolumeSetup && s.Step != step.VolumeTeardown && s.Step != step.KubeletWait:
		return false
	case s.API == nil:
		return s.Deleting
	}
	return len(evidence.ResourceClaims(s.API)) > 0 || slices.ContainsFunc(s.API.Spec.Volumes, func(v corev1.Volume) bool {
		return v.CSI != nil || v.PersistentVolumeClaim != nil || v.Ephemeral != nil
	})
}

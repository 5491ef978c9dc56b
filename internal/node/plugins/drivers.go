package plugins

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
)

// staleAfter is how long a survey stands in for a later one that has not ended.
const staleAfter = 15 * time.Second

// Drivers finds the CSI and DRA drivers that have registered with the kubelet, and the resource claims that the kubelet
// has recorded, one survey at a time. Its only call is GetInfo, with which the kubelet too learns a driver's name.
type Drivers struct {
	try.One[survey]
	// registry belongs to the outstanding survey.
	registry registry
}

type survey struct {
	evidence.Drivers
	plugins []evidence.Plugin
	claims  map[string][]evidence.DeviceClaim // by pod UID
	err     error
}

// Gather adds to Node.Plugins, and finds Node.Drivers and each step's Recorded.
func (co *Drivers) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet := in.Node.Kubelet
	if kubelet.PID == 0 || kubelet.RootDir == "" || !slices.ContainsFunc(in.Steps, mayNeedDriver) {
		return nil, nil
	}
	co.Start(nil, func() (s survey) {
		root := view.Path(kubelet.PID, "root")
		s.plugins, s.Registry = co.registry.list(view, root, kubelet.RootDir)
		s.Checkpoint = filepath.Join(kubelet.RootDir, "dra_manager_state")
		s.claims, s.err = readCheckpoint(filepath.Join(root, s.Checkpoint))
		return s
	})
	co.Wait(ctx)
	seen, at := co.Latest()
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
	case s.SkipCostlyCollectors || !s.MayWaitForVolumes():
		return false
	case s.API == nil:
		return s.Deleting
	}
	return len(evidence.ResourceClaims(s.API)) > 0 || slices.ContainsFunc(s.API.Spec.Volumes, func(v corev1.Volume) bool {
		return v.CSI != nil || v.PersistentVolumeClaim != nil || v.Ephemeral != nil
	})
}

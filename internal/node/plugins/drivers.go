package plugins

import (
	"context"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// Drivers finds the CSI and DRA drivers that have registered with the kubelet, and the resource claims that the kubelet
// has recorded. Its only call is GetInfo, with which the kubelet too learns a driver's name.
type Drivers struct{ registry registry }

// Gather adds to Node.Plugins, and finds Node.Drivers and each step's Recorded.
func (co *Drivers) Gather(_ context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	kubelet := in.Node.Kubelet
	if kubelet.PID == 0 || kubelet.RootDir == "" || !slices.ContainsFunc(in.Steps, mayNeedDriver) {
		return nil, nil
	}
	root, seen := view.Path(kubelet.PID, "root"), evidence.Drivers{Checkpoint: filepath.Join(kubelet.RootDir, "dra_manager_state")}
	plugins, registry := co.registry.list(view, root, kubelet.RootDir)
	seen.Registry = registry
	claims, err := readCheckpoint(filepath.Join(root, seen.Checkpoint))
	return func(to *evidence.Inspection) {
		adding(plugins)(to)
		to.Node.Drivers = seen
		for i, s := range to.Steps {
			to.Steps[i].Recorded = claims[s.Pod.UID]
		}
	}, err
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

package volumes

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// The Node is read at most every nodeGap, and stands in for a later read that fails for nodeStale.
const nodeGap, nodeStale = 2 * time.Second, 15 * time.Second

// API is the API server, as the node may read it.
type API interface {
	// VolumeOf returns the PersistentVolume that a claim is bound to; zero if there is none.
	VolumeOf(ctx context.Context, namespace, claim string) (evidence.PersistentVolume, error)
	// Unattached returns the volumes that the kubelet has asked to have attached, and that are not.
	Unattached(ctx context.Context) ([]evidence.CSIVolume, error)
	// DriversOf returns the drivers whose devices are allocated to a ResourceClaim.
	DriversOf(ctx context.Context, namespace, claim string) ([]string, error)
}

// Claims asks the API server what is behind the claims of a pod that waits: which PersistentVolume, and whether that is
// attached, or which DRA drivers. It asks until a claim is bound or allocated. The kubelet names a volume's directory
// after its PersistentVolume, so Claims has to run before the collector of volumes.
type Claims struct {
	api API
	// These are kept for as long as the pod waits.
	volumes map[claimKey]evidence.PersistentVolume
	drivers map[claimKey][]string

	unattached []evidence.CSIVolume
	nodeRead   time.Time
	// err is the first error of the current Gather.
	err error
}

type claimKey struct{ podUID, name string }

// NewClaims returns a collector that asks api.
func NewClaims(api API) *Claims {
	return &Claims{api: api, volumes: map[claimKey]evidence.PersistentVolume{}, drivers: map[claimKey][]string{}}
}

// Gather finds each step's Claims and Allocated. It returns what it has when ctx ends, and the first error.
func (co *Claims) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	co.err = nil
	waiting := map[string]bool{}
	volumes, devices := make([]map[string]evidence.PersistentVolume, len(in.Steps)), make([][]evidence.DeviceClaim, len(in.Steps))
	for i, s := range in.Steps {
		if s.API != nil && s.MayWaitForVolumes() {
			waiting[s.Pod.UID] = true
			volumes[i], devices[i] = co.volumesOf(ctx, s), co.devicesOf(ctx, s)
		}
	}
	maps.DeleteFunc(co.volumes, func(key claimKey, _ evidence.PersistentVolume) bool { return !waiting[key.podUID] })
	maps.DeleteFunc(co.drivers, func(key claimKey, _ []string) bool { return !waiting[key.podUID] })
	return func(to *evidence.Inspection) {
		for i := range volumes {
			to.Steps[i].Claims, to.Steps[i].Allocated = volumes[i], devices[i]
		}
	}, co.err
}

func (co *Claims) volumesOf(ctx context.Context, s evidence.Snapshot) map[string]evidence.PersistentVolume {
	found := map[string]evidence.PersistentVolume{}
	for _, v := range s.API.Spec.Volumes {
		claim, _ := evidence.VolumeOf(s.API, &v)
		if claim.Kind != evidence.ClaimVolume {
			continue
		}
		key := claimKey{s.Pod.UID, claim.Source}
		if co.volumes[key].Name == "" {
			volume, err := co.api.VolumeOf(ctx, s.Pod.Namespace, key.name)
			co.volumes[key], co.err = volume, cmp.Or(co.err, err)
		}
		if volume := co.volumes[key]; volume.Name != "" {
			volume.Unattached = volume.CSI.Driver != "" && !s.Deleting && !s.InRuntime().Alive() && co.isUnattached(ctx, volume.CSI, s.Node.Now)
			found[v.Name] = volume
		}
	}
	return found
}

func (co *Claims) isUnattached(ctx context.Context, volume evidence.CSIVolume, now time.Time) bool {
	if now.Sub(co.nodeRead) >= nodeGap {
		unattached, err := co.api.Unattached(ctx)
		if co.err = cmp.Or(co.err, err); err == nil {
			co.unattached, co.nodeRead = unattached, now
		}
	}
	return now.Sub(co.nodeRead) < nodeStale && slices.Contains(co.unattached, volume)
}

func (co *Claims) devicesOf(ctx context.Context, s evidence.Snapshot) (found []evidence.DeviceClaim) {
	for _, name := range evidence.ResourceClaims(s.API) {
		key := claimKey{s.Pod.UID, name}
		if len(co.drivers[key]) == 0 {
			drivers, err := co.api.DriversOf(ctx, s.Pod.Namespace, name)
			co.drivers[key], co.err = drivers, cmp.Or(co.err, err)
		}
		for _, driver := range co.drivers[key] {
			found = append(found, evidence.DeviceClaim{Name: name, Driver: driver})
		}
	}
	return found
}

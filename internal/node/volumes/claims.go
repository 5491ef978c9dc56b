package volumes

import (
	"cmp"
	"context"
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
	API API
	// known is about the claims of the pods in the last inspection.
	known answers

	unattached []evidence.CSIVolume
	nodeRead   time.Time
}

type answers struct {
	volumes map[claimKey]evidence.PersistentVolume
	drivers map[claimKey][]string
}

type claimKey struct{ podUID, name string }

// round is the state of one Gather.
type round struct {
	*Claims
	earlier answers
	now     time.Time
	err     error
}

// Gather finds each step's Claims and Allocated. It returns what it has when ctx ends, and the first error.
func (co *Claims) Gather(ctx context.Context, _ *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	r := round{Claims: co, earlier: co.known, now: in.Node.Now}
	co.known = answers{map[claimKey]evidence.PersistentVolume{}, map[claimKey][]string{}}
	volumes, devices := make([]map[string]evidence.PersistentVolume, len(in.Steps)), make([][]evidence.DeviceClaim, len(in.Steps))
	for i, s := range in.Steps {
		if s.API != nil && s.MayWaitForVolumes() {
			volumes[i], devices[i] = r.volumesOf(ctx, s), r.devicesOf(ctx, s)
		}
	}
	return func(to *evidence.Inspection) {
		for i := range volumes {
			to.Steps[i].Claims, to.Steps[i].Allocated = volumes[i], devices[i]
		}
	}, r.err
}

// ask makes a request unless time has run out.
func (r *round) ask(ctx context.Context, request func() error) {
	err := ctx.Err()
	if err == nil {
		err = request()
	}
	r.err = cmp.Or(r.err, err)
}

func (r *round) volumesOf(ctx context.Context, s evidence.Snapshot) (found map[string]evidence.PersistentVolume) {
	for _, v := range s.API.Spec.Volumes {
		claim, _ := evidence.VolumeOf(s.API, &v)
		if claim.Kind != evidence.ClaimVolume {
			continue
		}
		key := claimKey{s.Pod.UID, claim.Source}
		volume := r.earlier.volumes[key]
		if volume.Name == "" {
			r.ask(ctx, func() (err error) { volume, err = r.API.VolumeOf(ctx, s.Pod.Namespace, key.name); return err })
		}
		if volume.Name == "" {
			continue
		}
		r.known.volumes[key] = volume
		volume.Unattached = volume.CSI.Driver != "" && !s.Deleting && !s.InRuntime().Alive() && r.isUnattached(ctx, volume.CSI)
		if found == nil {
			found = map[string]evidence.PersistentVolume{}
		}
		found[v.Name] = volume
	}
	return found
}

func (r *round) isUnattached(ctx context.Context, volume evidence.CSIVolume) bool {
	if r.now.Sub(r.nodeRead) >= nodeGap {
		r.ask(ctx, func() error {
			unattached, err := r.API.Unattached(ctx)
			if err == nil {
				r.unattached, r.nodeRead = unattached, r.now
			}
			return err
		})
	}
	return r.now.Sub(r.nodeRead) < nodeStale && slices.Contains(r.unattached, volume)
}

func (r *round) devicesOf(ctx context.Context, s evidence.Snapshot) (found []evidence.DeviceClaim) {
	for _, name := range evidence.ResourceClaims(s.API) {
		key := claimKey{s.Pod.UID, name}
		drivers := r.earlier.drivers[key]
		if len(drivers) == 0 {
			r.ask(ctx, func() (err error) { drivers, err = r.API.DriversOf(ctx, s.Pod.Namespace, name); return err })
		}
		r.known.drivers[key] = drivers
		for _, driver := range drivers {
			found = append(found, evidence.DeviceClaim{Name: name, Driver: driver})
		}
	}
	return found
}

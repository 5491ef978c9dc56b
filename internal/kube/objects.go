package kube

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// get reads one object for a collector. It takes JSON, so that the object's API group need not be linked in.
func get[T any](ctx context.Context, l *Link, group, namespace, resource, name string) (object T, err error) {
	client, err := l.Client()
	if err != nil {
		return object, err
	}
	body, err := client.rest.Get().AbsPath(group).NamespaceIfScoped(namespace, namespace != "").Resource(resource).Name(name).
		SetHeader("Accept", runtime.ContentTypeJSON).Timeout(requestLimit).DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &object)
	}
	return object, err
}

// Lease reads the node's Lease.
func (l *Link) Lease(ctx context.Context) (evidence.Lease, error) {
	lease, err := get[struct {
		Spec struct {
			RenewTime            time.Time
			LeaseDurationSeconds int32
		}
	}](ctx, l, "/apis/coordination.k8s.io/v1", corev1.NamespaceNodeLease, "leases", l.Node())
	// The kubelet renews it four times in its duration.
	return evidence.Lease{Name: l.Node(), Renewed: lease.Spec.RenewTime, Interval: time.Duration(lease.Spec.LeaseDurationSeconds) * time.Second / 4}, err
}

// VolumeOf returns the PersistentVolume that a claim is bound to; zero if there is none.
func (l *Link) VolumeOf(ctx context.Context, namespace, claim string) (evidence.PersistentVolume, error) {
	pvc, err := get[corev1.PersistentVolumeClaim](ctx, l, "/api/v1", namespace, "persistentvolumeclaims", claim)
	if err != nil || pvc.Spec.VolumeName == "" {
		return evidence.PersistentVolume{}, err
	}
	pv, err := get[corev1.PersistentVolume](ctx, l, "/api/v1", "", "persistentvolumes", pvc.Spec.VolumeName)
	volume := evidence.PersistentVolume{Name: pv.Name, HostPath: pv.Spec.HostPath != nil}
	if csi := pv.Spec.CSI; csi != nil {
		volume.CSI = evidence.CSIVolume{Driver: csi.Driver, Handle: csi.VolumeHandle}
	}
	return volume, err
}

// Unattached returns the CSI volumes that the kubelet has asked to have attached, and that are not.
func (l *Link) Unattached(ctx context.Context) (volumes []evidence.CSIVolume, err error) {
	client, err := l.Client()
	if err != nil {
		return nil, err
	}
	node, err := client.Node(ctx)
	for _, name := range node.Status.VolumesInUse {
		id, isCSI := strings.CutPrefix(string(name), "kubernetes.io/csi/")
		if isCSI && !slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return v.Name == name }) {
			driver, handle, _ := strings.Cut(id, "^")
			volumes = append(volumes, evidence.CSIVolume{Driver: driver, Handle: handle})
		}
	}
	return volumes, err
}

// DriversOf returns the DRA drivers whose devices are allocated to a ResourceClaim.
func (l *Link) DriversOf(ctx context.Context, namespace, claim string) (drivers []string, err error) {
	type resourceClaim struct {
		Status struct {
			Allocation struct {
				Devices struct{ Results []struct{ Driver string } }
			}
		}
	}
	object, err := get[resourceClaim](ctx, l, "/apis/resource.k8s.io/v1", namespace, "resourceclaims", claim)
	if apierrors.IsNotFound(err) { // before Kubernetes 1.34 there is no v1
		object, err = get[resourceClaim](ctx, l, "/apis/resource.k8s.io/v1beta1", namespace, "resourceclaims", claim)
	}
	for _, device := range object.Status.Allocation.Devices.Results {
		drivers = append(drivers, device.Driver)
	}
	slices.Sort(drivers)
	return slices.Compact(drivers), err
}

package kube

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// VolumeOf returns the PersistentVolume that a claim is bound to; zero if there is none.
func (l *Link) VolumeOf(ctx context.Context, namespace, claim string) (evidence.PersistentVolume, error) {
	client, err := l.Client()
	if err != nil {
		return evidence.PersistentVolume{}, err
	}
	var pvc corev1.PersistentVolumeClaim
	err = client.rest.Get().Namespace(namespace).Resource("persistentvolumeclaims").Name(claim).Do(ctx).Into(&pvc)
	if err != nil || pvc.Spec.VolumeName == "" {
		return evidence.PersistentVolume{}, err
	}
	var pv corev1.PersistentVolume
	if err := client.rest.Get().Resource("persistentvolumes").Name(pvc.Spec.VolumeName).Do(ctx).Into(&pv); err != nil {
		return evidence.PersistentVolume{}, err
	}
	volume := evidence.PersistentVolume{Name: pv.Name, HostPath: pv.Spec.HostPath != nil}
	if csi := pv.Spec.CSI; csi != nil {
		volume.CSI = evidence.CSIVolume{Driver: csi.Driver, Handle: csi.VolumeHandle}
	}
	return volume, nil
}

// Unattached returns the CSI volumes that the kubelet has asked to have attached, and that are not.
func (l *Link) Unattached(ctx context.Context) ([]evidence.CSIVolume, error) {
	client, err := l.Client()
	if err != nil {
		return nil, err
	}
	node, err := client.Node(ctx)
	if err != nil {
		return nil, err
	}
	var volumes []evidence.CSIVolume
	for _, name := range node.Status.VolumesInUse {
		id, isCSI := strings.CutPrefix(string(name), "kubernetes.io/csi/")
		if isCSI && !slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return v.Name == name }) {
			driver, handle, _ := strings.Cut(id, "^")
			volumes = append(volumes, evidence.CSIVolume{Driver: driver, Handle: handle})
		}
	}
	return volumes, nil
}

// DriversOf returns the DRA drivers whose devices are allocated to a ResourceClaim.
func (l *Link) DriversOf(ctx context.Context, namespace, claim string) ([]string, error) {
	client, err := l.Client()
	if err != nil {
		return nil, err
	}
	var body []byte
	for _, version := range []string{"v1", "v1beta1"} { // before Kubernetes 1.34 there is no v1
		body, err = client.rest.Get().AbsPath("/apis/resource.k8s.io", version).Namespace(namespace).Resource("resourceclaims").Name(claim).
			SetHeader("Accept", runtime.ContentTypeJSON).DoRaw(ctx)
		if !apierrors.IsNotFound(err) {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	var object struct {
		Status struct {
			Allocation struct {
				Devices struct{ Results []struct{ Driver string } }
			}
		}
	}
	err = json.Unmarshal(body, &object)
	var drivers []string
	for _, device := range object.Status.Allocation.Devices.Results {
		drivers = append(drivers, device.Driver)
	}
	slices.Sort(drivers)
	return slices.Compact(drivers), err
}

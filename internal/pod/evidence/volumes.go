package evidence

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/text/lazy"
)

// Volumes is what the kubelet's directory shows of a pod's volumes.
type Volumes struct {
	// Began is when the kubelet began on the pod's volumes, for a pod that has no sandbox yet.
	Began time.Time
	// Unready are those that such a pod needs and does not have, or that have yet to answer the probe.
	Unready []Volume
	// Walks are those to which the kubelet is applying the pod's fsGroup.
	Walks []OwnershipWalk
	// Unreleased are those that a deleted pod still has, although nothing of it runs.
	Unreleased []Volume
	// SomeRemoved is set when the kubelet has already removed another volume of that pod.
	SomeRemoved bool
}

// PersistentVolume is what a claim is bound to. It is zero where that is not known.
type PersistentVolume struct {
	Name string
	// HostPath is set for a path of the node, which the kubelet neither mounts nor gives a directory.
	HostPath bool
	CSI      CSIVolume
	// Unattached is set while the Node says that the kubelet needs the volume, and not that it is attached.
	Unattached bool
}

// CSIVolume is a volume as its CSI driver knows it. It is zero for any other.
type CSIVolume struct {
	// Handle is compared, never shown: some drivers put a login in it.
	Driver, Handle string
}

// VolumeKind is the type of a volume, as its users call it.
type VolumeKind string

// The kinds that have advice of their own. Any other goes by its field in the pod's spec.
const (
	SecretVolume    VolumeKind = "Secret"
	ConfigMapVolume VolumeKind = "ConfigMap"
	ClaimVolume     VolumeKind = "claim"
	ProjectedVolume VolumeKind = "projected"
	EmptyDirVolume  VolumeKind = "emptyDir"
	HostPathVolume  VolumeKind = "hostPath"
	FlexVolume      VolumeKind = "FlexVolume driver"
)

// VolumeState is what was found of a volume.
type VolumeState string

// The states of a volume, each worded to follow its path.
const (
	VolumeAbsent    VolumeState = "does not exist"
	VolumeUnmounted VolumeState = "exists, with nothing mounted on it"
	VolumeMounted   VolumeState = "is mounted"
	VolumeSilent    VolumeState = "is mounted and does not answer"
	VolumeEmptying  VolumeState = "is being emptied by the kubelet"
)

// Volume is one volume of a pod.
type Volume struct {
	// Name is the one in the pod's spec or, where that is not known, its directory's.
	Name string
	Kind VolumeKind
	// Source names the Secret, ConfigMap, claim or driver behind it, if there is one.
	Source string
	CSI    CSIVolume
	State  VolumeState
	// Path is where it is or should be on the node.
	Path string
	// Filesystem is the type of what is mounted there.
	Filesystem string
	// Silent is for how long it has been in the state VolumeSilent.
	Silent time.Duration
}

// Busy is what keeps a mount from being removed. It is zero if nothing was found.
type Busy struct {
	Path string
	// Holders have a file or a directory of the mount in use. If Copy is set, nothing is mounted at Path any more, and the
	// one holder has the mount at Copy in its mount namespace.
	Holders []ProcessRef
	Copy    string
}

var busyPath = lazy.Regexp(`(?:^|[\s"])(?:/var(/run(?:/[^\s:"/]+){2,})|((?:/[^\s:"/]+){3,}))"?: (?:[Dd]evice or resource|target is) busy`)

// BusyPath returns the path that an error calls busy, if any. /var/run is a link to /run. A path as short as /run or
// /var/lib is no pod's mount, and is in use on every node.
func BusyPath(text string) string {
	if m := busyPath().FindStringSubmatch(text); m != nil {
		return m[1] + m[2]
	}
	return ""
}

// OwnershipWalk is the kubelet's pass over every file of a volume.
type OwnershipWalk struct {
	Volume
	Group int64
	// Share is an estimate of how much is done, from 0 to 1, and Left of the time to go; zero if there is none.
	Share float64
	Left  time.Duration
	// Idle is for how long the kubelet has changed no file.
	Idle time.Duration
}

// Finished reports whether the kubelet has given the pod its final phase, after which it sets up no volume and
// unmounts them all.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// NeededVolumes returns the volumes that a container uses. The kubelet sets up no others.
func NeededVolumes(pod *corev1.Pod) (volumes []*corev1.Volume) {
	containers := Containers(pod)
	for i := range pod.Spec.Volumes {
		if v := &pod.Spec.Volumes[i]; slices.ContainsFunc(containers, func(c corev1.Container) bool { return Uses(c, v.Name) }) {
			volumes = append(volumes, v)
		}
	}
	return volumes
}

// Uses reports whether the container has the volume, as a mount or as a device.
func Uses(c corev1.Container, volume string) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) ||
		slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume })
}

// VolumeOf names a volume, and reports whether the volume needs a mount to be ready, as opposed to just its directory. Kind is empty
// for a volume of which the kubelet's directory says nothing certain.
func VolumeOf(pod *corev1.Pod, spec *corev1.Volume) (v Volume, mounts bool) {
	v.Name = spec.Name
	switch {
	case spec.Secret != nil:
		v.Kind, v.Source = SecretVolume, spec.Secret.SecretName
	case spec.ConfigMap != nil:
		v.Kind, v.Source = ConfigMapVolume, spec.ConfigMap.Name
	case spec.Projected != nil:
		v.Kind = ProjectedVolume
	case spec.DownwardAPI != nil:
		v.Kind = "downwardAPI"
	case spec.EmptyDir != nil:
		v.Kind = EmptyDirVolume
	case spec.HostPath != nil:
		v.Kind = HostPathVolume
	case spec.PersistentVolumeClaim != nil:
		v.Kind, v.Source, mounts = ClaimVolume, spec.PersistentVolumeClaim.ClaimName, true
	case spec.Ephemeral != nil:
		v.Kind, v.Source, mounts = ClaimVolume, pod.Name+"-"+spec.Name, true
	case spec.CSI != nil:
		v.Kind, v.Source, mounts = "CSI driver", spec.CSI.Driver, true
	case spec.FlexVolume != nil:
		v.Kind, v.Source = FlexVolume, spec.FlexVolume.Driver
	case spec.NFS != nil:
		v.Kind, mounts = "nfs", true
	case spec.ISCSI != nil:
		v.Kind, mounts = "iscsi", true
	case spec.FC != nil:
		v.Kind, mounts = "fc", true
	}
	return v, mounts
}

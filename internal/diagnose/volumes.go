package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/safetext"
)

// Volumes is what the kubelet's folder shows of a pod's volumes.
type Volumes struct {
	// Began is when the kubelet began on the pod's volumes, for a pod that has no sandbox yet.
	Began time.Time
	// Unready are those that such a pod needs and does not have, the surest first.
	Unready []Volume
	// Walks are those to which the kubelet is applying the pod's fsGroup.
	Walks []OwnershipWalk
	// Unreleased are those that a deleted pod still has, although nothing of it runs.
	Unreleased []Volume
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
	// Name is the one in the pod's spec or, where that is not known, its folder's.
	Name string
	Kind VolumeKind
	// Source names the Secret, ConfigMap, claim or driver behind it, if there is one.
	Source string
	State  VolumeState
	// Path is where it is or should be on the node.
	Path string
	// Filesystem is the type of what is mounted there.
	Filesystem string
}

// OwnershipWalk is the kubelet's pass over every file of a volume.
type OwnershipWalk struct {
	Volume
	Group int64
	// Share is an estimate of how much is done, from 0 to 1, and Left of the time to go; zero if there is none.
	Share float64
	Left  time.Duration
	// At is the file or folder that the kubelet has reached, relative to Path.
	At string
	// Idle is for how long it has been there.
	Idle time.Duration
}

// title names the volume to the pod's users.
func (v Volume) title() string {
	title := "volume " + safetext.Name(v.Name)
	switch {
	case v.Source != "":
		return fmt.Sprintf("%s (%s %s)", title, v.Kind, safetext.Name(v.Source))
	case v.Kind != "":
		return fmt.Sprintf("%s (%s)", title, v.Kind)
	default:
		return title
	}
}

// facts lists all that was seen of the volumes, whether or not it proves anything.
func (v Volumes) facts() []Fact {
	volumes := slices.Concat(v.Unready, v.Unreleased)
	for _, walk := range v.Walks {
		volumes = append(volumes, walk.Volume)
	}
	return volumeFacts(volumes)
}

func volumeFacts(volumes []Volume) []Fact {
	const maxVolumes = 5
	var facts []Fact
	for _, v := range volumes[:min(len(volumes), maxVolumes)] {
		path := safetext.Message(v.Path)
		text := fmt.Sprintf("%s: %s %s", safetext.Name(v.Name), path, v.State)
		if v.Filesystem != "" {
			text += " (" + safetext.Name(v.Filesystem) + ")"
		}
		facts = append(facts, Fact{Text: text, Path: path})
	}
	return facts
}

// mountHelpers shows the mount and umount commands that the kubelet has long been waiting for.
func (s Snapshot) mountHelpers() []Fact {
	var facts []Fact
	for tree := range s.Host.heads(AsMounter) {
		if s.Node.Now.Sub(tree[0].Started) >= hangsAfter {
			facts = append(facts, chainOf(tree).evidence(s)...)
		}
	}
	return facts
}

// moreVolumes ends a summary that names the first of volumes.
func moreVolumes(volumes []Volume) string {
	if len(volumes) == 1 {
		return ""
	}
	return fmt.Sprintf(", and the kubelet waits for %d more", len(volumes)-1)
}

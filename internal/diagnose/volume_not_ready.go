package diagnose

import (
	"fmt"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

var volumeNotReady = Kind{Code: "volume-not-ready", Prove: proveVolumeNotReady}

// silentAfter is how long a volume may take to answer for its top folder.
const silentAfter = 10 * time.Second

// proveVolumeNotReady explains a pod with no sandbox: the kubelet makes none until every volume is there.
func proveVolumeNotReady(seen evidence.Snapshot) (Cause, bool) {
	volumes := unready(seen.Volumes)
	if len(volumes) == 0 {
		return claimNamedTwice(seen)
	}
	v := volumes[0]
	problem, source := "is not mounted yet", safetext.Name(v.Source)
	advice := "check the volume's driver and its storage"
	container, unknown := unknownContainer(seen, v.Name)
	switch {
	case unknown:
		problem, advice = "refers to container "+container+", which the pod does not have", "correct containerName in the volume's resourceFieldRef"
	case v.State == evidence.VolumeSilent:
		problem, advice = "is mounted and does not answer", "check the storage behind the volume, and the node's connection to it"
	case v.Kind == evidence.SecretVolume || v.Kind == evidence.ConfigMapVolume:
		advice = fmt.Sprintf("check that %s %s exists in the pod's namespace and has the keys that the volume names", v.Kind, source)
	case v.Kind == evidence.ProjectedVolume:
		advice = "check that each Secret, ConfigMap and service account that the volume projects exists"
	case v.Kind == evidence.FlexVolume:
		problem, advice = "has not been mounted by its driver", "check that the driver is installed on this node, succeeds, and prints nothing but its JSON answer"
	case v.Kind == evidence.HostPathVolume:
		problem, advice = "does not exist on the node", "create the path on the node, or correct the volume's path or type"
	case v.Kind == evidence.ClaimVolume && v.State == evidence.VolumeAbsent:
		advice = fmt.Sprintf("check that claim %s is bound, that no other node still has its volume attached, and that its driver runs on this node", source)
	}
	return Cause{
		Summary:  volumeTitle(v) + " " + problem + moreVolumes(volumes),
		Advice:   advice + "; the pod's FailedMount events have the kubelet's error",
		Command:  podEvents(seen),
		Evidence: append(volumeFacts(volumes), mountHelpers(seen)...),
		Volume:   v.Name,
		Step:     step.VolumeSetup,
		Since:    seen.Volumes.Began,
	}, true
}

// unready returns the volumes that hold up the pod, the most certain first.
func unready(volumes evidence.Volumes) []evidence.Volume {
	var silent, hostPaths, others, claims []evidence.Volume
	for _, v := range volumes.Unready {
		switch {
		case v.State == evidence.VolumeSilent:
			if v.Silent >= silentAfter {
				silent = append(silent, v)
			}
		case v.Kind == evidence.HostPathVolume:
			hostPaths = append(hostPaths, v)
		case v.Kind == evidence.ClaimVolume && v.State == evidence.VolumeAbsent:
			claims = append(claims, v)
		default:
			others = append(others, v)
		}
	}
	// A claim whose volume could not be read may be on a hostPath, which never gets a folder. So a missing one counts
	// only when all other folders are ready.
	if len(others) == 0 {
		others = claims
	}
	return slices.Concat(silent, hostPaths, others)
}

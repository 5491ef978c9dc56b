package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// silentAfter is how long a volume may take to answer for its top folder.
const silentAfter = 10 * time.Second

// proveVolumeNotReady explains a pod with no sandbox: the kubelet makes none until every volume is there.
func proveVolumeNotReady(seen evidence.Snapshot) (Cause, bool) {
	volumes := unready(seen.Volumes)
	// The volume that the kubelet says it cannot set up comes first. Of a hostPath, its directory shows nothing.
	if q, _ := loggedFailure(seen); q.Volume != "" && !seen.Volumes.Began.IsZero() {
		at := slices.IndexFunc(volumes, func(v evidence.Volume) bool { return v.Name == q.Volume || seen.Claims[v.Name].Name == q.Volume })
		if at >= 0 {
			volumes[0], volumes[at] = volumes[at], volumes[0]
		} else if slices.ContainsFunc(seen.API.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == q.Volume && v.HostPath != nil }) {
			volumes = slices.Insert(volumes, 0, evidence.Volume{Name: q.Volume, Kind: evidence.HostPathVolume})
		}
	}
	if cause, twice := volumeNamedTwice(seen); twice || len(volumes) == 0 || behindLoop(seen) {
		return cause, twice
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
		problem, advice = "does not exist on the node, or is not of its type", "create the path on the node, or correct the volume's path or type"
	case v.Kind == evidence.ClaimVolume && v.State == evidence.VolumeAbsent:
		advice = fmt.Sprintf("check that claim %s is bound, that no other node still has its volume attached, and that its driver runs on this node", source)
	}
	return Cause{
		Summary:  volumeTitle(v) + " " + problem + moreVolumes(volumes),
		Advice:   advice + inEvents(seen),
		Command:  podEvents(seen),
		Evidence: volumeFacts(volumes),
		Volume:   v.Name,
		Step:     step.VolumeSetup,
		Since:    seen.Volumes.Began,
	}.whyNot(seen), true
}

// unready returns the volumes that hold up the pod, the most certain first.
func unready(volumes evidence.Volumes) []evidence.Volume {
	var silent, others, claims []evidence.Volume
	for _, v := range volumes.Unready {
		switch {
		case v.State == evidence.VolumeSilent:
			if v.Silent >= silentAfter {
				silent = append(silent, v)
			}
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
	return slices.Concat(silent, others)
}

// unknownContainer returns a container whose resources the volume is to show, and that the pod does not have.
func unknownContainer(s evidence.Snapshot, volume string) (string, bool) {
	spec, _ := find(cmp.Or(s.API, &corev1.Pod{}).Spec.Volumes, func(v corev1.Volume) bool { return v.Name == volume })
	items := cmp.Or(spec.DownwardAPI, &corev1.DownwardAPIVolumeSource{}).Items
	for _, source := range cmp.Or(spec.Projected, &corev1.ProjectedVolumeSource{}).Sources {
		if source.DownwardAPI != nil {
			items = append(items, source.DownwardAPI.Items...)
		}
	}
	for _, item := range items {
		if ref := item.ResourceFieldRef; ref != nil && evidence.SpecOf(s.API, ref.ContainerName).Name == "" {
			return safetext.Name(ref.ContainerName), true
		}
	}
	return "", false
}

// volumeNamedTwice compares what the pod asks for with what exists. The kubelet knows a volume by its driver and handle,
// sets it up under one of its names, and waits for the other for ever.
func volumeNamedTwice(s evidence.Snapshot) (Cause, bool) {
	if s.API == nil || s.Deleting || s.Volumes.Began.IsZero() || s.Node.Now.Sub(s.Volumes.Began) < ProvenWithin {
		return Cause{}, false
	}
	first := map[string]*corev1.Volume{}
	for _, v := range evidence.NeededVolumes(s.API) {
		if v.PersistentVolumeClaim == nil {
			continue
		}
		claim, bound := v.PersistentVolumeClaim.ClaimName, s.Claims[v.Name]
		identity := cmp.Or(bound.CSI.Driver+bound.CSI.Handle, claim)
		other := first[identity]
		if first[identity] = v; other == nil {
			continue
		}
		cause := Cause{
			Summary:  fmt.Sprintf("volumes %s and %s both name claim %s, and the kubelet sets up only one of them", other.Name, v.Name, claim),
			Advice:   "declare the claim as one volume, and mount that at each path",
			Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.spec.volumes}"),
			Evidence: slices.Concat(volumeFacts(s.Volumes.Unready), workFacts(s)),
			Volume:   v.Name, Step: step.VolumeSetup, Since: s.Volumes.Began,
		}
		if other.PersistentVolumeClaim.ClaimName == claim {
			return cause, len(s.Volumes.Unready) == 0 && goroutines(s.Work).in(").WaitForAttachAndMount")
		}
		volumes := []string{s.Claims[other.Name].Name, bound.Name}
		cause.Summary = fmt.Sprintf("volumes %s and %s are PersistentVolumes %s and %s, which have one volumeHandle, and the kubelet sets up only one of them",
			other.Name, v.Name, volumes[0], volumes[1])
		cause.Advice = "give each PersistentVolume a volumeHandle of its own, or use one claim with a subPath for each mount"
		cause.Command = command(slices.Concat([]string{"kubectl", "get", "pv"}, volumes, []string{"-o", "custom-columns=NAME:.metadata.name,HANDLE:.spec.csi.volumeHandle"})...)
		return cause, len(s.Volumes.Unready) == 1 && slices.Contains([]string{other.Name, v.Name}, s.Volumes.Unready[0].Name)
	}
	return Cause{}, false
}

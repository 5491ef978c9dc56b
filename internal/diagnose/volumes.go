package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// volumeTitle names the volume to the pod's users.
func volumeTitle(v evidence.Volume) string {
	return withDetail("volume "+safetext.Name(v.Name), strings.TrimSpace(string(v.Kind)+" "+safetext.Name(v.Source)))
}

// allVolumeFacts lists all that was seen of the volumes, whether or not it proves anything.
func allVolumeFacts(v evidence.Volumes) []Fact {
	volumes := slices.Concat(unready(v), v.Unreleased)
	for _, walk := range v.Walks {
		volumes = append(volumes, walk.Volume)
	}
	return volumeFacts(volumes)
}

func volumeFacts(volumes []evidence.Volume) []Fact {
	const maxVolumes = 5
	var facts []Fact
	for _, v := range volumes[:min(len(volumes), maxVolumes)] {
		path := safetext.Message(v.Path)
		text := fmt.Sprintf("%s: %s %s", safetext.Name(v.Name), cmp.Or(path, "its path"), cmp.Or(v.State, "has failed the kubelet's check"))
		facts = append(facts, Fact{Text: withDetail(text, safetext.Name(v.Filesystem)), Path: path})
	}
	return facts
}

// mountHelper follows the mount or umount command that the kubelet has long been waiting for; nil if there is none.
func mountHelper(s evidence.Snapshot) waitfor.Path {
	for _, tree := range s.Host.Trees(evidence.AsMounter) {
		if s.Node.Now.Sub(tree[0].Started) >= hangsAfter {
			return pathFrom(s, tree[0])
		}
	}
	return nil
}

// whyNot adds to the cause of a volume what its mount helper waits for, or else what the kubelet has logged.
func (c Cause) whyNot(s evidence.Snapshot) Cause {
	if path := mountHelper(s); path != nil {
		c.Summary += "; its mount helper " + waitOf(s, path)
		return c.along(s, path)
	}
	if q, ok := loggedFailure(s); ok {
		c.Summary += "; the kubelet says: " + q.Text
		if known, ok := errtable.Named(q.Row); ok {
			return withAdvice(s, c, known)
		}
	}
	return c
}

// moreVolumes ends a summary that names the first of volumes.
func moreVolumes(volumes []evidence.Volume) string {
	return when(len(volumes) > 1, fmt.Sprintf(", and the kubelet waits for %d more", len(volumes)-1))
}

// silentAfter is how long a volume may take to answer for its top directory.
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
		advice = "check that each Secret, ConfigMap and service account that the volume projects exists, and that the signer of any podCertificate runs"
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
	// A claim whose volume could not be read may be on a hostPath, which never gets a directory. So a missing one counts
	// only when all other directories are ready.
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
			Advice:   "declare the claim as one volume, and mount that at each path; kubelet 1.35 no longer needs that",
			Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.spec.volumes}"),
			Evidence: slices.Concat(volumeFacts(s.Volumes.Unready), workFacts(s)),
			Volume:   v.Name, Step: step.VolumeSetup, Since: s.Volumes.Began,
		}
		if other.PersistentVolumeClaim.ClaimName == claim {
			return cause, !s.Node.Kubelet.AtLeast(35) && len(s.Volumes.Unready) == 0 && goroutines(s.Work).in(").WaitForAttachAndMount")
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

// proveVolumeOwnership explains the wait in which the kubelet changes the group of every file of a volume.
func proveVolumeOwnership(seen evidence.Snapshot) (Cause, bool) {
	if len(seen.Volumes.Walks) == 0 {
		return Cause{}, false
	}
	// Volumes are walked at the same time, so the pod waits for the longest.
	w := slices.MaxFunc(seen.Volumes.Walks, func(a, b evidence.OwnershipWalk) int { return cmp.Compare(a.Left, b.Left) })
	percent := min(int64(w.Share*100), 99)
	progress := &Progress{Phase: "changing ownership", Done: percent, Total: 100, Unit: "percent"}
	summary := fmt.Sprintf("the kubelet is applying fsGroup %d to every file of %s: about %d%% done", w.Group, volumeTitle(w.Volume), percent)
	switch {
	case w.Idle >= stallAfter:
		summary += ", no progress for " + safetext.Duration(w.Idle)
	case w.Left > 0:
		left := max(w.Left.Round(time.Second), time.Second)
		summary, progress.ETASeconds = summary+", "+safetext.Duration(left)+" left", left.Seconds()
	}

	return Cause{
		Summary:  summary,
		Advice:   "let it finish, as no command speeds it up; with fsGroupChangePolicy: OnRootMismatch in the pod's securityContext the next start skips this, unless fsGroup or the volume's top directory changes",
		Evidence: []Fact{{Text: "the kubelet is changing the files under " + w.Path, PID: seen.Node.Kubelet.PID, Path: w.Path}},
		Progress: progress,
		Step:     step.VolumeSetup,
		Since:    seen.Volumes.Began,
	}, true
}

// proveVolumeNotReleased explains a deleted pod of which nothing runs: the kubelet keeps it until every volume is gone.
func proveVolumeNotReleased(seen evidence.Snapshot) (Cause, bool) {
	volumes := unreleased(seen)
	if len(volumes) == 0 {
		return Cause{}, false
	}
	v := volumes[max(0, slices.IndexFunc(volumes, func(v evidence.Volume) bool { return v.Path == seen.Busy.Path }))]
	c := Cause{Evidence: volumeFacts(volumes), Volume: v.Name, Step: step.VolumeTeardown}
	var problem string
	switch v.State {
	case evidence.VolumeEmptying:
		problem = "is still being emptied"
		c.Advice = "wait, as no command speeds it up; the kubelet deletes its files one by one, and the pod goes when the last has"
	case evidence.VolumeMounted:
		problem = "is still mounted"
		c.Advice = "ask the node's operator to check the volume's storage and driver; a forced deletion does not unmount it"
		c.adviseOperator(seen, "check the volume's storage and driver", evidence.KubeletLog)
	default:
		problem = "has not been removed from the node"
		c.Advice = "ask the node's operator why the kubelet cannot remove the volume"
		c.adviseOperator(seen, strings.TrimSpace("check the volume's driver "+safetext.Name(v.CSI.Driver)), evidence.KubeletLog)
	}
	c.Summary = volumeTitle(v) + " " + problem + moreVolumes(volumes)
	return c.whyNot(seen), true
}

// unreleased returns the volumes that hold up the deletion: those that are mounted, then being emptied, then the rest.
func unreleased(s evidence.Snapshot) []evidence.Volume {
	if !unmounting(s) {
		return nil
	}
	in := func(state evidence.VolumeState) []evidence.Volume {
		return slices.DeleteFunc(slices.Clone(s.Volumes.Unreleased), func(v evidence.Volume) bool { return v.State != state })
	}
	busy := slices.Concat(in(evidence.VolumeMounted), in(evidence.VolumeEmptying))
	// The kubelet's last act is to delete the pod with no grace period. A directory that is left then holds nothing up.
	if s.API != nil && evidence.Finished(s.API) && evidence.HeldByFinalizer(s.API) {
		return busy
	}
	return append(busy, in(evidence.VolumeUnmounted)...)
}

// unmounting reports whether the kubelet has come to the pod's volumes. It first stops the pod, then has the drivers of
// its resource claims release their devices, and then gives it its final phase. Until then every volume stays mounted,
// and holds nothing up. That phase is not seen after a forced deletion, so the work on the volumes counts too.
func unmounting(s evidence.Snapshot) bool {
	if s.API != nil && evidence.Finished(s.API) {
		return true
	}
	// Where calls cannot be seen, one may hang that has left no sandbox yet.
	if s.API != nil && s.MayHide(step.RunPodSandbox) {
		return false
	}
	return s.Volumes.SomeRemoved || mountHelper(s) != nil ||
		slices.ContainsFunc(s.Volumes.Unreleased, func(v evidence.Volume) bool { return v.State == evidence.VolumeEmptying })
}

// withBusy names what holds a mount, for a cause that says only what fails or stands still because of that.
func (c Cause) withBusy(s evidence.Snapshot) Cause {
	busy := s.Busy
	if len(busy.Holders) == 0 || !c.Is(Symptom) && !slices.Contains([]Code{"volume-not-released", "runtime-blocked", "kubelet-blocked"}, c.Code) {
		return c
	}
	c.Advice, c.Culprit = "ask the node's operator to free that mount; a forced deletion leaves it behind", ""
	if holder := busy.Holders[0]; busy.Copy != "" {
		c.Summary += "; a copy of the mount is left elsewhere on the node"
		c.OperatorAdvice = fmt.Sprintf("unmount the copy, in the mount namespace of process %d, and the next try succeeds; first see it", holder.PID)
		c.Command = command("grep", "-F", busy.Copy, fmt.Sprintf("/proc/%d/mountinfo", holder.PID))
		c.Evidence = slices.Insert(c.Evidence, 0, Fact{Text: fmt.Sprintf("the copy is at %s, in the mount namespace of %s", busy.Copy, holder), PID: holder.PID, Path: busy.Copy})
		return c
	}
	var pids []int
	for i, holder := range busy.Holders {
		pids = append(pids, holder.PID)
		c.Evidence = slices.Insert(c.Evidence, i, Fact{Text: fmt.Sprintf("%s has a file or its working directory in %s", holder, busy.Path), PID: holder.PID, Path: busy.Path})
	}
	c.Summary += "; the mount is busy, as a process on the node is using it"
	c.OperatorAdvice, c.Command = "make the process leave the mount or end it, and the next try succeeds; first see what it is", showPIDs(pids...)
	return c
}

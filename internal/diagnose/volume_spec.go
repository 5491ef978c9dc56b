package diagnose

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The functions in this file find what the API server accepts in a pod's volumes, and the kubelet can never set up.

func showVolumes(s evidence.Snapshot) string {
	return kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.spec.volumes}")
}

// unknownContainer returns a container whose resources the volume is to show, and that the pod does not have.
func unknownContainer(s evidence.Snapshot, volume string) (string, bool) {
	if s.API == nil {
		return "", false
	}
	var items []corev1.DownwardAPIVolumeFile
	for i := range s.API.Spec.Volumes {
		switch v := &s.API.Spec.Volumes[i]; {
		case v.Name != volume:
		case v.DownwardAPI != nil:
			items = v.DownwardAPI.Items
		case v.Projected != nil:
			for _, source := range v.Projected.Sources {
				if source.DownwardAPI != nil {
					items = append(items, source.DownwardAPI.Items...)
				}
			}
		}
	}
	for _, item := range items {
		if ref := item.ResourceFieldRef; ref != nil && evidence.SpecOf(s.API, ref.ContainerName).Name == "" {
			return safetext.Name(ref.ContainerName), true
		}
	}
	return "", false
}

// claimNamedTwice explains a kubelet that waits for volumes of which none is missing: it mounts a claim once, under one
// of its names, and waits for the other for ever.
func claimNamedTwice(s evidence.Snapshot) (Cause, bool) {
	const settledAfter = 5 * time.Second
	if s.API == nil || s.Deleting || s.Volumes.Began.IsZero() || s.Node.Now.Sub(s.Volumes.Began) < settledAfter ||
		len(s.Volumes.Unready) > 0 || !trail(s.Work).in(").WaitForAttachAndMount") {
		return Cause{}, false
	}
	first := map[string]string{}
	for _, v := range evidence.NeededVolumes(s.API) {
		if v.PersistentVolumeClaim == nil {
			continue
		}
		claim := v.PersistentVolumeClaim.ClaimName
		if other, twice := first[claim]; twice {
			return Cause{
				Summary: fmt.Sprintf("volumes %s and %s both name claim %s, and the kubelet sets up only one of them",
					safetext.Name(other), safetext.Name(v.Name), safetext.Name(claim)),
				Advice:   "declare the claim as one volume, and mount that at each path",
				Command:  showVolumes(s),
				Evidence: append([]Fact{{Text: "no volume is missing from the pod's folder, yet the kubelet waits for its volumes"}}, workFacts(s)...),
				Volume:   v.Name, Step: step.VolumeSetup, Since: s.Volumes.Began,
			}, true
		}
		first[claim] = v.Name
	}
	return Cause{}, false
}

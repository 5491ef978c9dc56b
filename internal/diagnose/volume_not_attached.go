package diagnose

import (
	"fmt"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

var volumeNotAttached = Kind{Code: "volume-not-attached", Prove: proveVolumeNotAttached}

// proveVolumeNotAttached explains a pod that waits for the attach controller. A node may not read another's
// VolumeAttachments, so who has the volume is left to the command.
func proveVolumeNotAttached(s evidence.Snapshot) (Cause, bool) {
	for _, v := range csiVolumes(s, nil) {
		bound := s.Claims[v.Name]
		if !bound.Unattached {
			continue
		}
		text := fmt.Sprintf("the Node has PersistentVolume %s, of CSI driver %s, in volumesInUse and not in volumesAttached", bound.Name, safetext.Name(v.CSI.Driver))
		return Cause{
			Summary:  volumeTitle(v) + " is not attached to this node yet",
			Advice:   "check whether a pod on another node still uses the claim; the pod's FailedAttachVolume events have the error",
			Evidence: []Fact{{Text: text}},

			OperatorAdvice: "see which node has the volume; if it is another, end its pod there and do not detach by force, and otherwise read the log of the driver's attacher",
			Command:        "kubectl get volumeattachments | " + command("awk", "-v", "pv="+bound.Name, "NR == 1 || $3 == pv"),
		}.aboutVolume(s, v), true
	}
	return Cause{}, false
}

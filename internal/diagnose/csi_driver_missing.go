package diagnose

import "github.com/crilens/crilens/internal/pod/evidence"

var csiDriverMissing = Kind{Code: "csi-driver-missing", Prove: proveCSIDriverMissing}

// proveCSIDriverMissing explains a pod whose volume nobody on the node can mount or unmount.
func proveCSIDriverMissing(s evidence.Snapshot) (Cause, bool) {
	for _, v := range csiVolumes(s, unreleased(s)) {
		if cause, ok := missingDriver(s, evidence.CSIDriver, v.CSI.Driver, volumeTitle(v)); ok {
			return cause.aboutVolume(s, v), true
		}
	}
	return Cause{}, false
}

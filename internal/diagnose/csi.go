package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

// The kubelet gives a CSI call up after csiTimeout. It then waits for csiFirstPause, and twice as long each time.
const csiTimeout, csiFirstPause, csiLongestPause = 2 * time.Minute, 500 * time.Millisecond, 122 * time.Second

// csiCalls are the calls with which the kubelet sets a volume up and tears it down.
var csiCalls = []string{"NodeStageVolume", "NodePublishVolume", "NodeExpandVolume", "NodeUnpublishVolume", "NodeUnstageVolume"}

// proveCSIHung explains a pod that waits for a volume on which a call to its driver stands still. That call need not be
// the pod's own: the kubelet mounts a volume only while nothing else is being done to it, such as NodeUnstageVolume.
func proveCSIHung(s evidence.Snapshot) (Cause, bool) {
	for _, v := range csiVolumes(s, s.Volumes.Unreleased) {
		driver, _ := s.Node.Plugin(evidence.CSIDriver, v.CSI.Driver)
		if s.Claims[v.Name].Unattached || driver.Dead {
			continue
		}
		caller, call := csiCaller(s, v)
		since := waitBegan(s)
		// The driver may go on after the kubelet has given up, and refuse each retry meanwhile.
		handler, served, childrenServeOthers := csiHandler(s, v, driver)
		caller, call = cmp.Or(caller, handler), cmp.Or(call, served)
		if childrenServeOthers {
			since = s.Node.Now.Add(csiTimeout) // so that no child counts
		}
		hung := pluginCall{plugin: driver, method: cmp.Or(call, "the kubelet"), about: "volume " + safetext.Name(v.Name), since: since}
		if caller != nil {
			hung.trail.own = goroutines{*caller}
		} else if !driver.Process.Halted() || s.Deleting && !unmounting(s) {
			continue
		}
		if call == "NodeUnstageVolume" && !since.IsZero() {
			hung.since = since.Add(-csiTimeout) // it began when the volume's last pod left
		}
		cause := hung.cause(s)
		cause.RetriedWithin = csiPause(s.Age())
		return cause.aboutVolume(s, v), true
	}
	return Cause{}, false
}

// csiCaller finds the kubelet's goroutine that waits for the volume's driver. Only the call's arguments count, as the
// rest of its stack is strewn with other pods' volumes.
func csiCaller(s evidence.Snapshot, v evidence.Volume) (*evidence.Goroutine, string) {
	for _, g := range s.Node.Stacks.Kubelet {
		client, _ := g.FrameIn(evidence.PluginClients[evidence.CSIDriver]...)
		given := func(name string) bool { return slices.Contains(client.Arguments, name) }
		at := slices.IndexFunc(csiCalls, func(call string) bool { return strings.HasSuffix(client.Function, "."+call) })
		switch {
		case g.Still < hangsAfter || !given(v.CSI.Driver):
		case strings.HasSuffix(client.Function, ".nodeGetCapabilities"):
			// That is about no volume, and comes before every mount.
			if !s.Deleting {
				return &g, "NodeGetCapabilities"
			}
		// Pods let go of a volume that they share side by side, each at a path with its UID.
		case at >= 0 && given(v.CSI.Handle) && (!s.Deleting || given(s.Pod.UID)):
			return &g, csiCalls[at]
		}
	}
	return nil, ""
}

// csiHandler finds the goroutine with which a driver in Go has long been serving a call about the volume, and that call.
// A stale slot can name the volume in another's frame, so it takes the one that does so in most frames. It also reports
// whether the driver runs a command for another call, and none for this one.
func csiHandler(s evidence.Snapshot, v evidence.Volume, driver evidence.Plugin) (handler *evidence.Goroutine, served string, childrenServeOthers bool) {
	const runsCommand = "os/exec.(*Cmd)."
	most, anyRuns := 0, false
	for _, g := range s.Node.Stacks.Plugins {
		call, serves := find(csiCalls, func(call string) bool { return g.In("csi._Node_" + call + "_Handler") })
		if !serves || g.Of.PID != driver.PID || moving(g) {
			continue
		}
		given := func(name string) int {
			return len(filter(g.Frames, func(f evidence.Frame) bool { return slices.Contains(f.Arguments, name) }))
		}
		if frames := given(v.CSI.Handle); frames > most && (!s.Deleting || given(s.Pod.UID) > 0) {
			handler, served, most = &g, call, frames
		}
		anyRuns = anyRuns || g.In(runsCommand)
	}
	return handler, served, anyRuns && handler != nil && !handler.In(runsCommand)
}

// csiPause bounds the time from one hung call to the proof of the next, for a wait of that age.
func csiPause(age time.Duration) time.Duration {
	return min(csiFirstPause<<min(max(age, 0)/csiTimeout, 8), csiLongestPause) + reprovenWithin
}

// proveCSIDriverMissing explains a pod whose volume nobody on the node can mount or unmount.
func proveCSIDriverMissing(s evidence.Snapshot) (Cause, bool) {
	for _, v := range csiVolumes(s, unreleased(s)) {
		if cause, ok := missingDriver(s, evidence.CSIDriver, v.CSI.Driver, volumeTitle(v)); ok {
			return cause.aboutVolume(s, v), true
		}
	}
	return Cause{}, false
}

// proveVolumeNotAttached explains a pod that waits for the attach controller. A node may not read another's
// VolumeAttachments, so who has the volume is left to the command.
func proveVolumeNotAttached(s evidence.Snapshot) (Cause, bool) {
	for _, v := range csiVolumes(s, nil) {
		bound := s.Claims[v.Name]
		if !bound.Unattached {
			continue
		}
		text := fmt.Sprintf("the Node lists PersistentVolume %s, of CSI driver %s, as needed (volumesInUse) and not as attached", bound.Name, safetext.Name(v.CSI.Driver))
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

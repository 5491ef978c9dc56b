package diagnose

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/waitfor"
)

// This file has the causes of CSI and DRA drivers, after what they have in common.

// missingDriver is the cause for a driver that is not registered, or whose socket is dead. what is the pod's volume or
// claim that needs it.
func missingDriver(s evidence.Snapshot, kind evidence.PluginKind, name, what string) (Cause, bool) {
	driver, registered := s.Node.Plugin(kind, name)
	registry := s.Node.Drivers.Registry
	if registered && !driver.Dead || registry == "" {
		return Cause{}, false
	}
	cause := aboutPlugin(s, driver)
	cause.Summary = pluginTitle(driver) + " is not running on this node; it is needed for " + what
	cause.OperatorAdvice = "find the driver's pod on this node, and why it is down"
	if !registered {
		cause.Summary = pluginTitle(driver) + " is not registered on this node; it is needed for " + what
		cause.Evidence = []Fact{{Text: "no socket in " + registry + " answers for that driver", Path: registry}}
		cause.OperatorAdvice = "check that the driver is installed under that name, that its pod runs on this node, and that it registers in " + registry
	}
	if s.API != nil {
		cause.Command = podsOfNode(s.API)
	}
	socket := cmp.Or(driver.Socket, path.Join(path.Dir(registry), "plugins", name, "*.sock"))
	return cause.lacking(s, waitfor.Node{Name: socket, State: waitfor.Absent}), true
}

// waitBegan is the earliest that the kubelet can have called a driver for the pod's present wait.
func waitBegan(s evidence.Snapshot) time.Time {
	switch {
	case !s.Volumes.Began.IsZero() && s.Volumes.Began.Before(s.Since):
		return s.Volumes.Began
	case s.StartUnknown:
		return time.Time{}
	}
	return s.Since
}

// csiVolumes returns the CSI volumes that the kubelet has yet to set up or, among unreleased, to tear down.
func csiVolumes(s evidence.Snapshot, unreleased []evidence.Volume) []evidence.Volume {
	return slices.DeleteFunc(slices.Concat(s.Volumes.Unready, unreleased), func(v evidence.Volume) bool {
		return v.CSI.Driver == "" || v.State == evidence.VolumeSilent
	})
}

// aboutVolume adds what the causes of one volume have in common.
func (c Cause) aboutVolume(s evidence.Snapshot, v evidence.Volume) Cause {
	c.Evidence = append(c.Evidence, volumeFacts([]evidence.Volume{v})...)
	c.Volume, c.Step, c.Since = v.Name, step.VolumeSetup, s.Volumes.Began
	if s.Deleting {
		c.Step, c.Since = step.VolumeTeardown, time.Time{}
	}
	return c
}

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

// proveDeviceNotPrepared explains a pod that waits for a DRA driver. The kubelet has claims prepared after the volumes
// are mounted and before it makes a sandbox, and released after the pod has stopped and before the volumes are unmounted.
func proveDeviceNotPrepared(s evidence.Snapshot) (cause Cause, ok bool) {
	if !s.Step.Is(step.Assumed) || s.InRuntime().Alive() || s.Node.Runtime.Listed.IsZero() {
		return Cause{}, false
	}
	switch cause, ok = hungDRADriver(s); {
	case ok:
	case s.Age() < hangsAfter || workerIsElsewhere(s):
	case s.Deleting:
		cause, ok = unfinishedClaims(s, s.Recorded, "released")
		cause.Advice = "ask the node's operator to check the DRA driver; a forced deletion does not release the devices"
	case !s.Volumes.Began.IsZero() && len(s.Volumes.Unready) == 0:
		cause, ok = unfinishedClaims(s, unprepared(s), "prepared")
		cause = cause.whyNot(s)
		cause.Advice = "if the claim is not at fault, ask the node's operator to check the driver" + inEvents(s)
	}
	cause.WaitsFor, cause.Command = "a DRA driver", cmp.Or(cause.Command, podEvents(s))
	return cause, ok
}

// hungDRADriver finds the pod's worker waiting for a driver's answer.
func hungDRADriver(s evidence.Snapshot) (Cause, bool) {
	call, hangs := findCall(s, evidence.DRADriver, trails(s, s.Work, evidence.AsKubelet))
	claims := claimsOf(s.Recorded, call.plugin.Name)
	if !hangs || len(claims) == 0 || len(call.trail.behind) > 0 {
		return Cause{}, false
	}
	call.about, call.since = claimTitle(claims[0]), waitBegan(s)
	cause := call.cause(s)
	cause.Traits = Hang
	return cause, true
}

// workerIsElsewhere reports whether the pod's worker was seen at other work than that on its claims.
func workerIsElsewhere(s evidence.Snapshot) bool {
	return slices.ContainsFunc(s.Work, func(g evidence.Goroutine) bool {
		return g.In("kubelet.(*Kubelet).Sync") && !g.In("/cm/dra.") && g.Pod == s.Pod.UID && g.Still >= hangsAfter
	})
}

// unprepared returns the claims that the kubelet has asked for in vain. It records none while a driver is missing.
func unprepared(s evidence.Snapshot) []evidence.DeviceClaim {
	// A driver may prepare a claim and return no device, so the lack of one counts only if something else has gone wrong.
	_, failed := loggedFailure(s)
	claims := s.Recorded
	if len(claims) == 0 {
		claims, failed = s.Allocated, false
	}
	return filter(claims, func(c evidence.DeviceClaim) bool {
		_, missing := missingDriver(s, evidence.DRADriver, c.Driver, "")
		driver, _ := s.Node.Plugin(evidence.DRADriver, c.Driver)
		return !c.Prepared && (failed || missing || driver.Process.Halted())
	})
}

// unfinishedClaims is the cause while no call is seen to hang: the last has failed, or was given up.
func unfinishedClaims(s evidence.Snapshot, claims []evidence.DeviceClaim, done string) (Cause, bool) {
	if len(claims) == 0 {
		return Cause{}, false
	}
	for _, c := range claims {
		if cause, ok := missingDriver(s, evidence.DRADriver, c.Driver, claimTitle(c)); ok {
			return cause, true
		}
	}
	claim := claims[0]
	driver, _ := s.Node.Plugin(evidence.DRADriver, claim.Driver)
	cause := aboutPlugin(s, driver)
	cause.Summary = fmt.Sprintf("%s has not %s %s", pluginTitle(driver), done, claimTitle(claim))
	switch {
	case len(claimsOf(claims, claim.Driver)) < len(claims):
		// The kubelet stops at the first that fails, and records no order.
		cause = Cause{Summary: fmt.Sprintf("the pod's resource claims are not %s; one of their DRA drivers fails", done)}
	case driver.Process.Halted():
		cause = pluginCall{plugin: driver, method: "the kubelet", about: claimTitle(claim)}.cause(s)
	}
	for _, c := range claims {
		text := fmt.Sprintf("%s has %s of driver %s, not yet %s", s.Node.Drivers.Checkpoint, claimTitle(c), safetext.Name(c.Driver), done)
		cause.Evidence = append(cause.Evidence, Fact{Text: text, Path: s.Node.Drivers.Checkpoint})
	}
	return cause, true
}

func claimsOf(claims []evidence.DeviceClaim, driver string) []evidence.DeviceClaim {
	return slices.DeleteFunc(slices.Clone(claims), func(c evidence.DeviceClaim) bool { return c.Driver != driver })
}

func claimTitle(c evidence.DeviceClaim) string { return "ResourceClaim " + safetext.Name(c.Name) }

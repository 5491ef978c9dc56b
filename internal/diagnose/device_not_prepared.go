package diagnose

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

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
	if len(s.Recorded) > 0 {
		return slices.DeleteFunc(slices.Clone(s.Recorded), func(c evidence.DeviceClaim) bool { return c.Prepared })
	}
	return slices.DeleteFunc(slices.Clone(s.Allocated), func(c evidence.DeviceClaim) bool {
		_, missing := missingDriver(s, evidence.DRADriver, c.Driver, "")
		return !missing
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

package diagnose

import (
	"cmp"
	"path"
	"slices"
	"time"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/waitfor"
)

// The functions in this file serve the causes of both CSI and DRA drivers.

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

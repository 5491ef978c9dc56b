package diagnose

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

var devicePluginHung = Kind{Code: "device-plugin-hung", Prove: proveDevicePluginHung}

// proveDevicePluginHung explains a pod that waits for the kubelet's call to a device plugin. The kubelet allocates
// devices in its main loop and with no time limit, so meanwhile it takes in no new pod and no deletion. Only its stacks
// show such a call.
func proveDevicePluginHung(s evidence.Snapshot) (Cause, bool) {
	if !s.Call.IsZero() {
		return Cause{}, false
	}
	worker, busy := busyWorker(s)
	if call := deviceCall(worker); call != "" {
		cause := hungDevicePlugin(s, worker, call)
		// PreStartContainer times out before the budget does, so a retry is not early to call hung.
		if s.WaitingReason() != "CreateContainerConfigError" {
			cause.Traits = Hang
		}
		return cause, true
	}
	if busy || !unadmitted(s) && !stopNotBegun(s) {
		return Cause{}, false
	}
	for _, g := range s.Node.Stacks.Kubelet {
		call := deviceCall(g)
		if call == "" || !g.In(").syncLoop") {
			continue
		}
		cause := hungDevicePlugin(s, g, call)
		cause.Traits = StallsNode | Hang
		cause.Summary += "; until it does, the kubelet admits no pod and begins no deletion"
		cause.OperatorAdvice = "ending the plugin's process frees the kubelet, and fails the pod that it is admitting; " + cause.OperatorAdvice
		return cause, true
	}
	return Cause{}, false
}

// deviceCall names the call to a device plugin in which the goroutine stands still; empty if there is none.
func deviceCall(g evidence.Goroutine) string {
	const client = ".(*devicePluginClient)."
	frame, ok := g.FrameIn(client)
	if !ok || g.Still < hangsAfter {
		return ""
	}
	_, call, _ := strings.Cut(frame.Function, client)
	return call
}

func hungDevicePlugin(s evidence.Snapshot, g evidence.Goroutine, call string) Cause {
	plugin, known := calledDevicePlugin(s, g)
	cause := hungPlugin(s, plugin, &g, call, "")
	if !known {
		cause.Summary = "a device plugin has not answered " + call
		cause.Advice = "ask the node's operator to check the node's device plugins"
	}
	cause.WaitsFor = "a device plugin"
	return cause
}

// calledDevicePlugin goes by the resource that the kubelet's device manager points at. A pod's own worker calls only the
// plugins of that pod.
func calledDevicePlugin(s evidence.Snapshot, g evidence.Goroutine) (evidence.Plugin, bool) {
	own := g.In(".podWorkerLoop")
	plugins := slices.DeleteFunc(slices.Clone(s.Node.Plugins), func(p evidence.Plugin) bool {
		return p.Kind != evidence.DevicePlugin || own && !slices.ContainsFunc(s.Specs(), func(c corev1.Container) bool {
			_, wanted := c.Resources.Limits[corev1.ResourceName(p.Name)]
			return wanted
		})
	})
	if len(plugins) == 1 {
		return plugins[0], true
	}
	for _, f := range g.Frames {
		named := slices.DeleteFunc(slices.Clone(plugins), func(p evidence.Plugin) bool { return !slices.Contains(f.Names, p.Name) })
		if len(named) == 1 && strings.Contains(f.Function, "/devicemanager.(*ManagerImpl).") {
			return named[0], true
		}
	}
	return evidence.Plugin{Kind: evidence.DevicePlugin}, false
}

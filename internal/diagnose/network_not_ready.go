package diagnose

import "github.com/crilens/crilens/internal/pod/evidence"

var networkNotReady = Kind{Code: "network-not-ready", Traits: Silent, Prove: proveNetworkNotReady}

// proveNetworkNotReady explains a pod that gets no sandbox because the runtime has no working network plugin.
func proveNetworkNotReady(s evidence.Snapshot) (Cause, bool) {
	why := s.Node.Runtime.NetworkNotReady
	if why == "" || !s.Call.IsZero() || s.Deleting || s.API == nil || s.API.Spec.HostNetwork || s.InRuntime().Alive() {
		return Cause{}, false
	}
	return Cause{
		Summary:  "the node's pod network is not ready",
		Advice:   "check that the network plugin's own pod runs on this node and has written its CNI configuration",
		Command:  podsOfNode(s.API),
		Evidence: []Fact{{Text: "the runtime reports: " + why}},
	}, true
}

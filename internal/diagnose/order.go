package diagnose

import "slices"

// kinds is in order of depth: the first that is proven wins, so a hook that is blocked on a dead mount is
// mount-blocked rather than hook-hung.
var kinds = []Kind{
	// What a thread or process that works for the pod is blocked on.
	{"mount-blocked", HoldsCall, proveMountBlocked},
	{"cgroup-frozen", 0, proveCgroupFrozen},
	{"cpu-starved", Hang, proveCPUStarved},
	{"cni-hung", HoldsCall | Hang, proveCNIHung},
	{"systemd-unresponsive", WholeNode | StallsNode, proveSystemdUnresponsive},
	{"shim-unresponsive", 0, proveShimUnresponsive},
	{"oci-runtime-hung", HoldsCall | Hang, proveOCIRuntimeHung},
	{"process-unkillable", 0, proveProcessUnkillable},
	{"runtime-file-walk", HoldsCall, proveRuntimeFileWalk},
	{"snapshotter-hung", Hang, proveSnapshotterHung},
	{"nri-plugin-hung", HoldsCall | Hang, proveNRIPluginHung},

	// The node as a whole.
	{"runtime-down", WholeNode | NeverStallsNode, proveRuntimeDown},
	{"mount-blocked", HoldsCall | WholeNode, proveDatabaseBlocked},
	{"runtime-stalled", WholeNode | StallsNode, proveRuntimeStalled},
	{"kubelet-stalled", WholeNode | StallsNode, proveKubeletStalled},
	{"kubelet-disconnected", StallsNode, proveKubeletDisconnected},
	{"node-exhausted", WholeNode | StallsNodeIfStarting, proveNodeExhausted},

	// The plugins that the kubelet calls before it calls the runtime.
	{"device-plugin-hung", 0, proveDevicePluginHung},
	{"credential-provider-hung", 0, proveCredentialProviderHung},

	// What the kubelet already reports.
	{"network-not-ready", Silent, proveNetworkNotReady},
	{"cut-by-deadline", Symptom, proveCutByDeadline},
	{"limit-too-low", 0, proveLimitTooLow},
	{"hook-failed", Silent | Workload, proveHookFailed},
	{"pull-failed", Silent, provePullFailed},
	{"container-config-error", Silent, proveContainerConfigError},
	{"liveness-failed", Silent | Workload, proveLivenessFailed},
	{"crash-loop", Silent, proveCrashLoop},
	{"evicted", Silent | Workload, proveEvicted},

	// Volumes and devices, which the kubelet waits for before it has any image pulled.
	{"volume-ownership", 0, proveVolumeOwnership},
	{"csi-hung", Hang, proveCSIHung},
	{"csi-driver-missing", 0, proveCSIDriverMissing},
	{"volume-not-attached", 0, proveVolumeNotAttached},
	{"volume-not-ready", 0, proveVolumeNotReady},
	{"device-not-prepared", 0, proveDeviceNotPrepared},
	{"volume-not-released", 0, proveVolumeNotReleased},

	// Images.
	{"pull-queued", 0, provePullQueued},
	{"pull-stalled", Stalled, provePullStalled},
	{"pull-slow", NeverStallsNode, provePullSlow},

	// The pod's own state.
	{"hook-hung", Workload | Hang, proveHookHung},
	{"init-running", Workload, proveInitRunning},
	{"name-reserved", 0, proveNameReserved},
	{"container-failed", Workload, proveContainerFailed},
	{"sandbox-not-retried", 0, proveSandboxNotRetried},
	{"status-mismatch", Mismatch, proveStatusMismatch},
	{"finalizer", Workload, proveFinalizer},
	{"sigterm-ignored", Silent | WastesGrace, proveSigtermIgnored},
	{"draining", Silent | Benign, proveDraining},
	{"sidecar-running", Silent | Workload, proveSidecarRunning},
	{"not-ready", Silent | Workload, proveNotReady},

	// What is true of the step, yet may be only a symptom of the above.
	{"node-exhausted", StallsNodeIfStarting, proveExhaustedBeforeSandbox},
	{"disk-saturated", WholeNode | StallsNodeIfStarting, proveDiskSaturated},
	{"retry-loop", Symptom, proveRetryLoop},
	{"step-failed", Silent | Symptom, proveStepFailed},
	{"retry-loop", Symptom, proveLoggedLoop},

	// Where the code stands, when nothing shows why.
	{"runtime-blocked", HoldsCall | Hang, proveRuntimeBlocked},
	{"kubelet-blocked", Hang, proveKubeletBlocked},

	// What slows every step, when nothing holds this one.
	{"cpu-starved", Hang | Symptom, proveDaemonStarved},
}

// DeeperThan reports whether the other cause could be a mere symptom of this one.
func (c Cause) DeeperThan(other Cause) bool { return depth(c) < depth(other) }

// depth is lower for a deeper cause. A code can be both a cause and, on weaker evidence, a symptom.
func depth(c Cause) int {
	if i := slices.IndexFunc(kinds, func(k Kind) bool { return k.Code == c.Code && (k.Traits&Symptom != 0 || !c.Is(Symptom)) }); i >= 0 {
		return i
	}
	return len(kinds)
}

// only returns the kinds with these codes, in their order of depth.
func only(codes ...Code) []Kind {
	return slices.DeleteFunc(slices.Clone(kinds), func(k Kind) bool { return !slices.Contains(codes, k.Code) })
}

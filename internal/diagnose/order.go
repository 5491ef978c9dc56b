package diagnose

import "slices"

// kinds is in order of depth: the first that is proven wins, so a hook that is blocked on a dead mount is
// mount-blocked rather than hook-hung.
var kinds = []Kind{
	// What a thread or process that works for the pod is blocked on.
	mountBlocked,
	cgroupFrozen,
	cpuStarved,
	cniHung,
	systemdUnresponsive,
	shimUnresponsive,
	ociRuntimeHung,
	processUnkillable,
	runtimeFileWalk,
	snapshotterHung,
	nriPluginHung,

	// The node as a whole.
	runtimeDown,
	databaseBlocked,
	runtimeStalled,
	kubeletStalled,
	kubeletDisconnected,
	nodeExhausted,

	// The plugins that the kubelet calls before it calls the runtime.
	devicePluginHung,
	credentialProviderHung,

	// What the kubelet already reports.
	networkNotReady,
	cutByDeadline,
	limitTooLow,
	hookFailed,
	pullFailed,
	containerConfigError,
	crashLoop,

	// Volumes and devices, which the kubelet waits for before it has any image pulled.
	volumeOwnership,
	csiHung,
	csiDriverMissing,
	volumeNotAttached,
	volumeNotReady,
	deviceNotPrepared,
	volumeNotReleased,

	// Images.
	pullQueued,
	pullStalled,
	pullSlow,

	// The pod's own state.
	hookHung,
	initRunning,
	nameReserved,
	containerFailed,
	sandboxNotRetried,
	statusMismatch,
	finalizer,
	sigtermIgnored,
	draining,
	notReady,

	// What is true of the step, yet may be only a symptom of the above.
	exhaustedBeforeSandbox,
	diskSaturated,
	retryLoop,
	stepFailed,

	// Where the code stands, when nothing shows why.
	runtimeBlocked,
	kubeletBlocked,

	// What slows every step, when nothing holds this one.
	daemonStarved,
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

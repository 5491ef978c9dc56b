package diagnose

// A rule proves one cause, or declines.
type rule func(Snapshot) (Cause, bool)

// rules is in order of depth: the first that is proven wins, so a hook that is blocked on a dead mount is
// mount-blocked rather than hook-hung.
var rules = []rule{
	// What a thread or process that works for the pod is blocked on.
	mountBlocked,
	cgroupFrozen,
	cniHung,
	shimUnresponsive,
	ociRuntimeHung,
	processUnkillable,
	runtimeFileWalk,

	// The node as a whole.
	runtimeDown,
	databaseBlocked,
	runtimeStalled,
	kubeletStalled,

	// What the kubelet already reports.
	networkNotReady,
	pullFailed,
	containerConfigError,
	crashLoop,

	// Volumes, which the kubelet waits for before it has any image pulled.
	ownershipWalk,
	unreadyVolume,
	unreleasedVolume,

	// Images.
	queuedPull,
	stalledPull,
	slowPull,

	// The pod's own state.
	hookHung,
	initRunning,
	sandboxNotRetried,
	statusMismatch,
	finalizer,
	deafToSigterm,

	// What is true of the step, yet may be only a symptom of the above.
	diskSaturated,
	criOStage,
	retryLoop,
}

// nodeRules need no stuck pod; they get a Snapshot whose Subject is zero.
var nodeRules = []rule{runtimeDown, databaseBlocked, runtimeStalled, kubeletStalled, diskSaturated}

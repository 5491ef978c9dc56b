// Package diagnose names the cause of a long step from evidence that the probes gathered. It does no I/O.
package diagnose

import (
	"time"

	"github.com/crilens/crilens/internal/step"
)

// Code is the stable name of a cause. docs/causes.md describes each.
type Code string

// The causes.
const (
	HookHung             Code = "hook-hung"
	PullSlow             Code = "pull-slow"
	PullStalled          Code = "pull-stalled"
	PullQueued           Code = "pull-queued"
	VolumeOwnership      Code = "volume-ownership"
	VolumeNotReady       Code = "volume-not-ready"
	VolumeNotReleased    Code = "volume-not-released"
	InitRunning          Code = "init-running"
	SandboxNotRetried    Code = "sandbox-not-retried"
	StatusMismatch       Code = "status-mismatch"
	Finalizer            Code = "finalizer"
	NetworkNotReady      Code = "network-not-ready"
	PullFailed           Code = "pull-failed"
	ContainerConfigError Code = "container-config-error"
	CrashLoop            Code = "crash-loop"
	CNIHung              Code = "cni-hung"
	OCIRuntimeHung       Code = "oci-runtime-hung"
	ShimUnresponsive     Code = "shim-unresponsive"
	MountBlocked         Code = "mount-blocked"
	RuntimeFileWalk      Code = "runtime-file-walk"
	CgroupFrozen         Code = "cgroup-frozen"
	ProcessUnkillable    Code = "process-unkillable"
	SigtermIgnored       Code = "sigterm-ignored"
	RetryLoop            Code = "retry-loop"
	DiskSaturated        Code = "disk-saturated"
	RuntimeDown          Code = "runtime-down"
	RuntimeStalled       Code = "runtime-stalled"
	KubeletStalled       Code = "kubelet-stalled"
	Unknown              Code = "unknown"
)

// Silent reports whether the cause raises no event: the kubelet already reports it, or the pod is not stuck.
func (c Code) Silent() bool {
	return c == NetworkNotReady || c == PullFailed || c == ContainerConfigError || c == CrashLoop || c == SigtermIgnored
}

// Workload reports whether the cause is the pod's own matter, which its events keep off the Node.
func (c Code) Workload() bool { return c == HookHung || c == InitRunning || c == Finalizer }

// Cause says why a step takes so long.
//
// Summary and Advice reach the pod's users, so they name no host path, no PID, and no pod or image of another
// namespace. Those belong in Evidence and OperatorAdvice.
type Cause struct {
	Code    Code
	Summary string // one clause, in lower case and with no full stop
	Advice  string
	// OperatorAdvice, if set, replaces Advice for those who may see the node.
	OperatorAdvice string
	// Evidence proves the cause, the most telling fact first.
	Evidence []Fact
	Progress *Progress
	// Culprit is equal for pods that are held up by the same thing, such as one plugin, lock, mount or pull. It is
	// empty when the cause concerns this pod alone. It is compared, never shown.
	Culprit string
	// Step is the step that the evidence shows the pod to be in, and Since when it began; either may be unset. They
	// name a wait for which no call was seen.
	Step  step.Name
	Since time.Time
}

// Fact is one line of evidence. Text is complete by itself; PID and Path repeat its subject for programs.
type Fact struct {
	Text string
	PID  int
	Path string
}

// Progress is how far a step has come. Total is zero when it is not known, and so is ETA.
type Progress struct {
	Phase       string // such as "resolving", "downloading" or "unpacking"
	Done, Total int64
	Unit        string // "bytes", "files" or "percent"
	ETA         time.Duration
}

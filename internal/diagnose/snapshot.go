package diagnose

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/step"
)

// Snapshot is all that is known about one step at one moment.
type Snapshot struct {
	Subject
	Node *Node

	Host    Host    // the processes that work for the pod, and its shim
	Pull    Pull    // the image that the pod is waiting for
	Volumes Volumes // the pod's volumes in the kubelet's folder
}

// PodRef names a pod. UID is the one that the runtime knows, which for a static pod is its config hash.
type PodRef struct {
	Namespace, Name, UID string
}

func (p PodRef) String() string { return p.Namespace + "/" + p.Name }

// Subject is a step that needs explaining, as the timeline knows it.
type Subject struct {
	// Pod is zero for a call that concerns the whole node, such as ListContainerStats.
	Pod PodRef
	// API is the API server's copy of the pod, without environment, arguments and most metadata; nil if there is none.
	API *corev1.Pod
	// Claims has the name of the PersistentVolume behind each of the pod's volumes that is a claim, where it is known.
	Claims map[string]string
	// Deleting is set once the pod has been deleted, with or without force.
	Deleting bool

	// Step is only a guess from the pod's status when Node.Proxied is false: KubeletWait, VolumeSetup or
	// VolumeTeardown may then hide any call.
	Step  step.Name
	Since time.Time // the start of the first attempt
	// AtLeast is set when that start was not witnessed.
	AtLeast bool
	// Call is when the attempt in flight began; zero between attempts, and in a wait that is no call.
	Call time.Time
	// Quiet is set in a wait. Since then the pod is known to have made no call.
	Quiet time.Time
	// Granted is the time that the step may take by design: a grace period, a probe's timeout or a declared sleep.
	Granted time.Duration

	// Container is the one that the step is about, or in a wait the next to be started. Either ID may be empty.
	Container, ContainerID, SandboxID string
	// Image is the one being pulled, or in a wait that of the next container, if that is yet to be created.
	Image string
	// Executable is the name of the program that an exec hook or probe runs.
	Executable string

	Attempts int
	// Repeats counts the latest attempts that failed in the same way, and LastError is the latest failure's text.
	Repeats   int
	LastError string
	// Abandoned is when an earlier attempt was cut or given up. The runtime may still be working on it.
	Abandoned time.Time
	// Vanished names the containers that left the runtime although the kubelet was not seen to remove them.
	Vanished []string
}

// Node is what is known about the whole node. Snapshots of one moment share it and do not change it.
type Node struct {
	Now time.Time
	// Proxied is set when the kubelet's calls come through a relay, so that the absence of a call means something.
	Proxied bool
	// APIStale is set while the API server is away, so that its copies of pods may be out of date.
	APIStale bool
	// Pulls are the PullImage calls in flight, oldest first.
	Pulls   []PullCall
	Runtime Runtime
	Kubelet Kubelet
	Host    NodeHost
}

// PullCall is a PullImage call in flight.
type PullCall struct {
	Pod   PodRef
	Image string
	Since time.Time
}

// Kubelet is the kubelet's process. PID is zero when none was found.
type Kubelet struct {
	PID     int
	RootDir string
	// LastRelist is when it last listed sandboxes through a relay, which a working kubelet does every second.
	LastRelist time.Time
}

// Runtime is what the runtime says of itself over the CRI.
type Runtime struct {
	Socket        string
	Name, Version string // such as "containerd" or "cri-o"
	// Down is the error from a runtime that cannot be listed. Refuses is set if that is its own answer, and not for
	// want of a connection.
	Down    string
	Refuses bool
	// Silent is for how long it has left a list call unanswered.
	Silent time.Duration
	// NetworkNotReady is its reason for reporting that it cannot set up pod networks.
	NetworkNotReady string
	// Listed is when Pods was read, which is long ago if the runtime is down or silent.
	Listed time.Time
	// Pods has all that the runtime holds, by pod UID.
	Pods map[string]*RuntimePod
}

// RuntimePod is what the runtime holds of one pod, oldest first.
type RuntimePod struct {
	Pod    PodRef
	Labels map[string]string
	// FromAPI is set for a pod that the kubelet had from the API server, as opposed to a static one.
	FromAPI    bool
	Sandboxes  []Sandbox
	Containers []Container
}

// Sandbox is a pod sandbox as the runtime lists it.
type Sandbox struct {
	ID      string
	Ready   bool
	Handler string
	Created time.Time
}

// ContainerState is the CRI's state of a container.
type ContainerState string

// The states of a container.
const (
	Created      ContainerState = "created"
	Running      ContainerState = "running"
	Exited       ContainerState = "exited"
	UnknownState ContainerState = "unknown"
)

// Container is a container as the runtime lists it.
type Container struct {
	ID, SandboxID, Name string
	Attempt             uint32
	State               ContainerState
	Created             time.Time
}

// InRuntime returns what the runtime holds of the pod, which may be nothing.
func (s Snapshot) InRuntime() RuntimePod {
	if p := s.Node.Runtime.Pods[s.Pod.UID]; p != nil {
		return *p
	}
	return RuntimePod{Pod: s.Pod}
}

// Age is how long the step has run, over all attempts.
func (s Snapshot) Age() time.Duration { return s.Node.Now.Sub(s.Since) }

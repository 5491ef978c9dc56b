package evidence

import (
	"slices"
	"time"
)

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
	Layout          Layout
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
	Attempt uint32
	Created time.Time
	// Foreign is set if it lacks the label by which the kubelet finds a pod's sandboxes and containers.
	Foreign bool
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
	Foreign             bool // as for a sandbox
}

// Latest returns the newest attempt of a container.
func (p RuntimePod) Latest(name string) (Container, bool) {
	for _, c := range slices.Backward(p.Containers) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// Running counts the pod's containers that run.
func (p RuntimePod) Running() (n int) {
	for _, c := range p.Containers {
		if c.State == Running {
			n++
		}
	}
	return n
}

// Alive reports whether a sandbox or a container of the pod runs.
func (p RuntimePod) Alive() bool {
	return p.Running() > 0 || slices.ContainsFunc(p.Sandboxes, func(s Sandbox) bool { return s.Ready })
}

// ListedAnew reports whether the runtime's lists are from this inspection.
func (n *Node) ListedAnew() bool {
	return n.Runtime.Down == "" && n.Runtime.Silent == 0 && !n.Runtime.Listed.IsZero()
}

// NameOf is empty for a sandbox, and for a container that the runtime does not list.
func (p RuntimePod) NameOf(id string) string {
	return find(p.Containers, func(c Container) bool { return c.ID == id }).Name
}

// IDs lists those of the pod's sandboxes and containers.
func (p RuntimePod) IDs() (ids []string) {
	for _, s := range p.Sandboxes {
		ids = append(ids, s.ID)
	}
	for _, c := range p.Containers {
		ids = append(ids, c.ID)
	}
	return ids
}

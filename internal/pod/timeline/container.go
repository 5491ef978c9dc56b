package timeline

import (
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
)

// container is the record of one attempt of a container. Its fields say only what was seen, and its methods derive from
// them and from the pod's status where the container stands.
type container struct {
	pod                 *Pod
	name, id, sandboxID string
	attempt             uint32
	// created is zero if only the API server has told of it.
	created time.Time
	// reported is its state by the runtime's calls and lists; empty if only the API server has told of it.
	reported evidence.ContainerState

	started               time.Time // when its StartContainer succeeded, if that was seen
	hookEnded, stopCalled bool      // its postStart hook's call has ended; a StopContainer has begun
	// stage is the latest that an inspection has seen.
	stage evidence.Stage
	// failedCall is its StartContainer or postStart hook that failed, and failedHook when its status said so of that hook.
	failedCall *Step
	failedHook time.Time
	// The epochs in which it was started, and last known to exist. They are zero if calls were not seen then.
	startedIn, existedIn epoch
}

// An epoch is a period in which no call was missed.
type epoch uint

// saw takes in a state that a call or a list shows. No container runs twice, so it stays exited unless the runtime later
// says that it runs.
func (c *container) saw(state evidence.ContainerState) {
	if c.reported != evidence.Exited || state == evidence.Running {
		c.reported = state
	}
}

// status is what the API server says of this attempt; ok is false if it shows another, or none.
func (c *container) status() (status corev1.ContainerStatus, ok bool) {
	if c == nil || c.pod.API == nil {
		return status, false
	}
	status = evidence.StatusOf(c.pod.API, c.name)
	return status, runtimeID(status.ContainerID) == c.id
}

// state joins what the runtime and the API server say.
func (c *container) state() evidence.ContainerState {
	status, shown := c.status()
	exit, last := status.State.Terminated, status.LastTerminationState.Terminated
	// The kubelet also writes an exit for a container that it has merely lost track of.
	if shown && exit != nil && exit.Reason != "ContainerStatusUnknown" || last != nil && runtimeID(last.ContainerID) == c.id {
		return evidence.Exited
	}
	switch {
	case shown && status.State.Running != nil && (c.reported == "" || c.reported == evidence.Created):
		return evidence.Running
	case c.reported == "":
		return evidence.Exited
	}
	return c.reported
}

// runs is false for a nil container.
func (c *container) runs() bool { return c != nil && c.state() == evidence.Running }

// pastPostStart reports whether the container's postStart hook, if it has one, is over. The kubelet waits for that hook
// before it writes the container's status, and before it turns to another container.
func (c *container) pastPostStart() bool {
	if _, shown := c.status(); shown || c.hookEnded || c.stage > evidence.InPostStart {
		return true
	}
	if next := c.pod.lastStart; next != nil && next.ContainerID != c.id && !next.Start.Before(c.created) {
		return true
	}
	for _, other := range c.pod.containers {
		if other.created.After(c.created) {
			return true
		}
	}
	return false
}

// runtimeID drops the runtime's name from an ID in a pod's status.
func runtimeID(id string) string {
	_, bare, _ := strings.Cut(id, "://")
	return bare
}

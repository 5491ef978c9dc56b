package proxy

import (
	"time"

	"k8s.io/utils/lru"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// maxOwners is how many IDs are kept. The one that has gone unused for longest is dropped first. The observer asks the
	// runtime about an ID that the relay does not know.
	maxOwners = 8192
	// hookWindow is how soon after a container's creation a hook is more likely its postStart than its preStop.
	hookWindow = 3 * time.Second
)

// owners remembers the pod of each sandbox and container ID, since most calls carry nothing else.
type owners struct{ *lru.Cache }

type owner struct {
	namespace, pod, uid  string
	sandboxID, container string
	attempt              uint32
	hasPreStop           bool
	created              time.Time
}

func (o owners) add(id string, t *step.Target) {
	o.Add(id, owner{
		namespace: t.Namespace, pod: t.Pod, uid: t.UID, sandboxID: t.SandboxID, container: t.Container,
		attempt: t.Attempt, hasPreStop: t.HasPreStop, created: time.Now(),
	})
}

// get returns the zero owner for an unknown ID.
func (o owners) get(id string) owner {
	cached, _ := o.Get(id)
	w, _ := cached.(owner)
	return w
}

func (o owners) container(id string) *step.Target {
	id = safetext.Name(id)
	w := o.get(id)
	return &step.Target{
		Namespace: w.namespace, Pod: w.pod, UID: w.uid, SandboxID: w.sandboxID,
		ContainerID: id, Container: w.container, Attempt: w.attempt, HasPreStop: w.hasPreStop,
	}
}

func (o owners) sandbox(id string) *step.Target {
	id = safetext.Name(id)
	w := o.get(id)
	return &step.Target{Namespace: w.namespace, Pod: w.pod, UID: w.uid, SandboxID: id, Attempt: w.attempt}
}

func (o owners) justCreated(id string) bool { return time.Since(o.get(id).created) < hookWindow }

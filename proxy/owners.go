package proxy

import (
	"sync"
	"time"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// generation is how many IDs are added before those that went unused meanwhile are dropped. The observer asks the
	// runtime about an ID that the relay does not know.
	generation = 4096
	// hookWindow is how soon after a container's creation a hook is more likely its postStart than its preStop.
	hookWindow = 3 * time.Second
)

// owners remembers the pod of each sandbox and container ID, since most calls carry nothing else.
type owners struct {
	mu           sync.Mutex
	recent, aged map[string]*owner
}

type owner struct {
	namespace, pod, uid  string
	sandboxID, container string
	attempt              uint32
	hasPreStop           bool
	created              time.Time
}

func (o *owners) add(id string, t *step.Target) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.put(id, &owner{
		namespace: t.Namespace, pod: t.Pod, uid: t.UID, sandboxID: t.SandboxID, container: t.Container,
		attempt: t.Attempt, hasPreStop: t.HasPreStop, created: time.Now(),
	})
}

func (o *owners) put(id string, w *owner) {
	if o.recent == nil || len(o.recent) >= generation {
		o.recent, o.aged = map[string]*owner{}, o.recent
	}
	o.recent[id] = w
}

func (o *owners) remove(id string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.recent, id)
	delete(o.aged, id)
}

// get returns the zero owner for an unknown ID.
func (o *owners) get(id string) owner {
	o.mu.Lock()
	defer o.mu.Unlock()
	if w := o.recent[id]; w != nil {
		return *w
	}
	if w := o.aged[id]; w != nil {
		o.put(id, w)
		return *w
	}
	return owner{}
}

func (o *owners) container(id string) *step.Target {
	id = safetext.Name(id)
	w := o.get(id)
	return &step.Target{
		Namespace: w.namespace, Pod: w.pod, UID: w.uid, SandboxID: w.sandboxID,
		ContainerID: id, Container: w.container, Attempt: w.attempt, HasPreStop: w.hasPreStop,
	}
}

func (o *owners) sandbox(id string) *step.Target {
	id = safetext.Name(id)
	w := o.get(id)
	return &step.Target{Namespace: w.namespace, Pod: w.pod, UID: w.uid, SandboxID: id, Attempt: w.attempt}
}

func (o *owners) justCreated(id string) bool { return time.Since(o.get(id).created) < hookWindow }

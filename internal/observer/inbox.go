package observer

import (
	"slices"
	"sort"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/decide"
)

// inbox holds news for the timeline until the loop's next turn. The API server's own limits on the rate of changes
// bound it, and a loop that does not turn is replaced within seconds.
type inbox struct {
	mu   sync.Mutex
	news []news
}

type news struct {
	at    time.Time
	apply func()
}

func (i *inbox) put(apply func(at time.Time)) {
	i.mu.Lock()
	defer i.mu.Unlock()
	at := time.Now()
	i.news = append(i.news, news{at, func() { apply(at) }})
}

// drain takes the news that had come by then.
func (i *inbox) drain(until time.Time) []news {
	i.mu.Lock()
	defer i.mu.Unlock()
	n := sort.Search(len(i.news), func(n int) bool { return i.news[n].at.After(until) })
	all := i.news[:n]
	i.news = slices.Clone(i.news[n:])
	return all
}

// podNews passes the watch's news to the timeline.
type podNews struct{ o *observer }

func (n podNews) Set(pod *corev1.Pod) {
	n.o.inbox.put(func(at time.Time) { n.o.timeline.SetPod(pod, at) })
}

func (n podNews) Remove(pod *corev1.Pod) {
	n.o.inbox.put(func(at time.Time) { n.o.timeline.RemovePod(pod, at) })
}

func (n podNews) Absent(uid string) {
	n.o.inbox.put(func(at time.Time) { n.o.timeline.ConfirmRemoved(uid, at) })
}

func (n podNews) Complete() {
	n.o.inbox.put(func(at time.Time) {
		n.o.timeline.PodsComplete(at)
		n.o.scheduler.Request(decide.Urgent) // for pods that the runtime has and the API has not
	})
}

package events

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"

	"github.com/crilens/crilens/internal/decide"
)

const (
	writers    = 4
	maxPending = 4096
	// An event that could not be written for this long is dropped. The log has it.
	maxDelay = 30 * time.Minute
)

// Options configure a Recorder.
type Options struct {
	Log *slog.Logger
	// Pod and Node say which objects get events.
	Pod, Node bool
	// PodCondition says that a pod has PodStuck while a warning holds.
	PodCondition bool
	// NodeName and Write are called for each attempt to write. Write fails while there is no API server.
	NodeName func() string
	Write    func(context.Context, *corev1.Event) error
	Dropped  func()
}

// Recorder logs notifications at once, and writes them as events in the background.
type Recorder struct {
	Options
	queue workqueue.TypedRateLimitingInterface[string]

	mu      sync.Mutex
	pending map[string]*Delivery // the latest version of each event that is yet to be written
	crowd   crowd
}

// NewRecorder returns a recorder, which must be run.
func NewRecorder(o Options) *Recorder {
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[string](250*time.Millisecond, 10*time.Second)
	return &Recorder{Options: o, queue: workqueue.NewTypedRateLimitingQueue(retries), pending: map[string]*Delivery{}, crowd: crowd{}}
}

// Report never waits.
func (r *Recorder) Report(n decide.Notification) {
	if !n.Update {
		logTo(n, r.Log)
	}
	now := time.Now()
	if r.Pod && n.Pod.UID != "" {
		r.enqueue(Delivery{Notification: n, At: now})
	}
	if !n.PodOnly || n.Pod.UID == "" {
		r.enqueue(Delivery{Notification: n, At: now, ToNode: true})
	}
}

func (r *Recorder) enqueue(d Delivery) {
	if d.ToNode && !r.Node {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if d.ToNode && d.Pod.UID != "" {
		d = r.crowd.admit(d)
	}
	id := d.id()
	if r.pending[id] == nil && len(r.pending) >= maxPending {
		r.Dropped()
		return
	}
	if earlier := r.pending[id]; earlier != nil {
		d.First = cmp.Or(earlier.First, earlier.At)
	}
	r.pending[id] = &d
	r.queue.Add(id)
}

// Run writes events until ctx ends.
func (r *Recorder) Run(ctx context.Context) {
	var running sync.WaitGroup
	for range writers {
		running.Go(func() {
			for id, closed := r.queue.Get(); !closed; id, closed = r.queue.Get() {
				r.write(ctx, id)
				r.queue.Done(id)
			}
		})
	}
	<-ctx.Done()
	r.queue.ShutDown()
	running.Wait()
}

func (r *Recorder) write(ctx context.Context, id string) {
	r.mu.Lock()
	d := r.pending[id]
	r.mu.Unlock()
	if d == nil {
		return
	}
	switch err := r.Write(ctx, d.event(r.NodeName(), r.PodCondition)); {
	case err == nil:
	case !d.ToNode && (apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) || apierrors.IsNotFound(err)):
		if d.PodOnly && !d.Update { // else the Node has it already
			r.enqueue(Delivery{Notification: d.Notification, At: d.At, First: d.First, ToNode: true})
		}
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err), apierrors.IsForbidden(err), time.Since(d.At) > maxDelay:
		r.Log.Warn("an event was not written", "reason", d.Reason, "error", err)
		r.Dropped()
	default:
		r.queue.AddRateLimited(id)
		return
	}
	r.queue.Forget(id)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pending[id] == d {
		delete(r.pending, id)
	}
}

// Queued lists the events that are yet to be written.
func (r *Recorder) Queued() (all []Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.pending {
		all = append(all, *d)
	}
	return all
}

// Adopt queues the events of another observer, which has logged them. This one's own version of an event is newer.
func (r *Recorder) Adopt(all []Delivery) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range all {
		switch id := q.id(); {
		case r.pending[id] != nil:
			d := new(*r.pending[id]) // a writer may be reading it
			d.First, r.pending[id] = cmp.Or(q.First, q.At), d
			r.queue.Add(id)
		case len(r.pending) >= maxPending || time.Since(q.At) > maxDelay:
			r.Dropped()
		default:
			r.pending[id] = &q
			r.queue.Add(id)
		}
	}
}

package cluster

import (
	"context"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/view"
)

const (
	frameInterval = time.Second
	// Pods and events are watched. The rest is read again after rereadInterval, but for no more than a tenth of the time.
	rereadInterval = 5 * time.Second
	rereadShare    = 10
	retryInterval  = 2 * time.Second
)

// A follower says what a watch is for.
type follower struct {
	scope Scope
	// note takes in a pod of the scope, and frame is called every second. An error from that ends the watch.
	note  func(*survey, *corev1.Pod)
	frame func(ctx context.Context, s *survey, reread bool) error
	// fail is told why there is no frame for now.
	fail func(time.Time, error) error
}

// Watch calls show with a status every second, until ctx ends or show or fail returns an error.
func (c *Client) Watch(ctx context.Context, scope Scope, show func(view.ClusterStatus) error, fail func(time.Time, error) error) error {
	return c.keepFollowing(ctx, follower{scope, (*survey).note, func(ctx context.Context, s *survey, reread bool) error {
		if reread {
			s.readWorkloads(ctx)
		}
		return show(s.status(ctx, s.assess(s.Pod)))
	}, fail})
}

// keepFollowing waits for an API server that has answered once. Just after its start, that may even refuse a user.
func (c *Client) keepFollowing(ctx context.Context, f follower) error {
	var shown bool
	var frameErr error
	frame := f.frame
	f.frame = func(ctx context.Context, s *survey, reread bool) error {
		shown, frameErr = true, frame(ctx, s, reread)
		return frameErr
	}
	for {
		switch err := c.follow(ctx, f); {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // being interrupted is how a watch ends
		case !shown, frameErr != nil:
			return err
		case !apierrors.IsResourceExpired(err):
			if err := f.fail(time.Now(), err); err != nil {
				return err
			}
			try.Sleep(ctx, retryInterval)
		}
	}
}

// follow lists the pods and their events, and then watches them. It returns once they must be listed anew.
func (c *Client) follow(ctx context.Context, f follower) error {
	s := c.newSurvey(ctx, f.scope)
	version, err := c.EachPod(ctx, f.scope, func(pod *corev1.Pod) { f.note(s, pod) })
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	pods, events := changes(ctx, c.core.Pods(f.scope.Namespace).Watch, f.scope.options(), version, fail), (<-chan watch.Event)(nil)
	version = s.listEvents(ctx, f.scope.Namespace, podEvents)
	if s.eventsErr == nil && c.may(ctx, authorizationv1.ResourceAttributes{Verb: "watch", Resource: "events", Namespace: f.scope.Namespace}) {
		events = changes(ctx, c.core.Events(f.scope.Namespace).Watch, metav1.ListOptions{FieldSelector: podEvents}, version, fail)
	}
	var due time.Time
	for frame := time.After(0); ctx.Err() == nil; {
		var change watch.Event
		select {
		case change = <-pods:
		case change = <-events:
		case now := <-frame:
			reread := now.After(due)
			if reread && !due.IsZero() && s.readNodes(ctx) {
				return apierrors.NewResourceExpired("a node has been cordoned, so its Ready pods count too")
			}
			if reread && events == nil {
				s.listEvents(ctx, f.scope.Namespace, podEvents)
			}
			if reread {
				s.readOnDemand(ctx)
			}
			s.Now = time.Now().UTC()
			if err := f.frame(ctx, s, reread); err != nil {
				return err
			}
			if frame = time.After(frameInterval); reread {
				due = time.Now().Add(max(rereadInterval, rereadShare*time.Since(now)))
			}
			continue
		}
		switch object := change.Object.(type) {
		case *corev1.Event:
			s.noteEvent(object, change.Type == watch.Deleted)
		case *corev1.Pod:
			if f.note(s, object); change.Type == watch.Deleted {
				delete(s.pods, object.UID)
				delete(s.arrived, object.UID)
			}
		default:
			fail(apierrors.FromObject(object))
		}
	}
	return context.Cause(ctx)
}

// changes watches from a version on. It calls fail where the library would try again in silence, while old objects are
// shown as current.
func changes(ctx context.Context, open cache.WatchFuncWithContext, selected metav1.ListOptions, version string, fail func(error)) <-chan watch.Event {
	w, err := watchtools.NewRetryWatcherWithContext(ctx, version, &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector, options.FieldSelector = selected.LabelSelector, selected.FieldSelector
			w, err := open(ctx, options)
			if err != nil {
				fail(err)
			}
			return w, err
		},
	})
	if err != nil {
		fail(err)
		return nil
	}
	return w.ResultChan()
}

package cluster

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

const (
	frameInterval = time.Second
	// Events and nodes are read again after rereadInterval, or at once if a pod's change came with an event, but for no
	// more than a tenth of the time.
	rereadInterval = 15 * time.Second
	rereadShare    = 10
	retryInterval  = 5 * time.Second
)

// Watch calls show with a status every second, until ctx ends or show or fail returns an error. It lists the pods once
// and then watches them. An API server that has answered once is waited for, and fail is told why.
func (c *Client) Watch(ctx context.Context, scope Scope, show func(view.ClusterStatus) error, fail func(time.Time, error) error) error {
	var shown bool
	var showErr error
	for {
		err := c.follow(ctx, scope, func(st view.ClusterStatus) error {
			shown, showErr = true, show(st)
			return showErr
		})
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // being interrupted is how a watch ends
		case !shown, showErr != nil, apierrors.IsForbidden(err):
			return err
		case apierrors.IsResourceExpired(err):
			continue
		}
		if err := fail(time.Now(), err); err != nil {
			return err
		}
		try.Sleep(ctx, retryInterval)
	}
}

// follow returns once the pods must be listed anew.
func (c *Client) follow(ctx context.Context, scope Scope, show func(view.ClusterStatus) error) error {
	s := c.newSurvey(ctx, scope)
	version, err := c.EachPod(ctx, scope, s.note)
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	changes, err := watchtools.NewRetryWatcherWithContext(ctx, version, &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector, options.FieldSelector = scope.Selector, scope.options().FieldSelector
			w, err := c.core.Pods(scope.Namespace).Watch(ctx, options)
			if err != nil {
				fail(err) // the library would try again in silence, while old pods are shown as current
			}
			return w, err
		},
	})
	if err != nil {
		return err
	}
	var due, earliest time.Time
	for frame := time.After(0); ; {
		select {
		case change, open := <-changes.ResultChan():
			switch pod, isPod := change.Object.(*corev1.Pod); {
			case !open:
				return context.Cause(ctx)
			case !isPod:
				return apierrors.FromObject(change.Object)
			case change.Type == watch.Deleted:
				delete(s.pods, pod.UID)
			default:
				if cameWithEvent(cmp.Or(s.pods[pod.UID], &corev1.Pod{}), pod) {
					due = time.Time{}
				}
				s.note(pod)
			}
		case now := <-frame:
			if now.After(due) && now.After(earliest) {
				if !earliest.IsZero() && s.readNodes(ctx) {
					return apierrors.NewResourceExpired("a node has been cordoned, so its Ready pods count too")
				}
				s.readWorkloads(ctx)
				s.readEvents(ctx)
				due, earliest = time.Now().Add(rereadInterval), time.Now().Add(rereadShare*time.Since(now))
			}
			if s.Now = time.Now().UTC(); ctx.Err() != nil {
				return context.Cause(ctx)
			}
			if err := show(s.status(ctx, s.assess(s.Pod))); err != nil {
				return err
			}
			frame = time.After(frameInterval)
		}
	}
}

// cameWithEvent reports whether an event explains the change: a new warning, or another run of a postStart hook.
func cameWithEvent(before, after *corev1.Pod) bool {
	return kube.PodStuckOf(before).Message != kube.PodStuckOf(after).Message || slices.ContainsFunc(after.Spec.Containers, func(c corev1.Container) bool {
		was, is := evidence.StatusOf(before, c.Name), evidence.StatusOf(after, c.Name)
		return c.Lifecycle != nil && c.Lifecycle.PostStart != nil && was.ContainerID != is.ContainerID
	})
}

package cluster

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/view"
)

const (
	frameInterval = time.Second
	// Events and nodes are read again after rereadInterval, or later if that would take over a tenth of the time.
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
		select {
		case <-time.After(retryInterval):
		case <-ctx.Done():
		}
	}
}

// follow returns once the pods must be listed anew.
func (c *Client) follow(ctx context.Context, scope Scope, show func(view.ClusterStatus) error) error {
	pods, options := newUnsettled(), scope.options()
	version, err := c.EachPod(ctx, scope, pods.note)
	if err != nil {
		return err
	}
	var (
		o       assess.Objects
		notes   []string
		reread  time.Time
		changes = watch.NewEmptyWatch()
		updates <-chan watch.Event
	)
	defer func() { changes.Stop() }()
	frame := time.NewTimer(0)
	defer frame.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case change, open := <-updates:
			pod, isPod := change.Object.(*corev1.Pod)
			switch {
			case !open:
				updates = nil
				continue
			case !isPod:
				return apierrors.FromObject(change.Object)
			case change.Type == watch.Deleted:
				delete(pods.pods, pod.UID)
			case change.Type != watch.Bookmark:
				// The events at hand are older than the removal of a condition, and would bring its warning back.
				if before := pods.pods[pod.UID]; before != nil && kube.PodStuckOf(before).Type != kube.PodStuckOf(pod).Type {
					delete(o.Events, assess.EventUID(pod))
				}
				pods.note(pod)
			}
			version = pod.ResourceVersion
		case now := <-frame.C:
			if updates == nil {
				options.ResourceVersion, options.AllowWatchBookmarks = version, true
				next, err := c.core.Pods(scope.Namespace).Watch(ctx, options)
				if err != nil {
					return err
				}
				changes.Stop()
				changes, updates = next, next.ResultChan()
			}
			if now.After(reread) {
				o, notes = c.surroundings(ctx, scope, pods)
				reread = time.Now().Add(max(rereadInterval, rereadShare*time.Since(now)))
			}
			if o.Now = time.Now().UTC(); ctx.Err() != nil {
				return ctx.Err()
			}
			if err := show(statusOf(o, scope, pods.assess(o), notes[:len(notes):len(notes)])); err != nil {
				return err
			}
			frame.Reset(frameInterval)
		}
	}
}

package kube

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/crilens/crilens/internal/node/try"
)

const (
	// checkEvery is the most often that the server is asked for a sign of life, and checkLimit how long it has for it.
	checkEvery, checkLimit = 5 * time.Second, 5 * time.Second
	longestPause           = 8 * time.Second
	// A list of anyVersion may come from a stale cache, and one of liveVersion does not.
	anyVersion, liveVersion = "0", ""
	maxConfirmations        = 256
)

// ErrConnecting is a Link's error until its first attempt has ended.
var ErrConnecting = errors.New("no answer yet")

// Pods is told of the node's pods. What it is given never changes afterwards.
type Pods interface {
	Set(*corev1.Pod)
	Remove(*corev1.Pod)
	// Absent answers Link.Confirm: a live read did not find the pod.
	Absent(uid string)
	// Complete follows each full list.
	Complete()
}

// Link keeps a connection and a watch on the node's pods, from credentials that may not exist yet.
//
// It stands in for client-go's reflector, which hides whether its copy is current. Here that decides whether a
// disagreement between the API and the runtime means anything.
type Link struct {
	identify func() (Identity, error)
	verify   chan struct{}
	confirm  chan podName
	known    map[types.UID]*corev1.Pod
	// version is the latest that was seen. A list that names one is served from the server's cache; without it, each
	// node that reconnects could have all the cluster's pods read from etcd.
	version string

	mu     sync.Mutex
	client *Client
	node   string
	err    error
}

// NewLink returns a link that asks identify before each attempt to connect. node is the name to go by until then.
func NewLink(node string, identify func() (Identity, error)) *Link {
	return &Link{identify: identify, verify: make(chan struct{}, 1), confirm: make(chan podName, maxConfirmations), version: anyVersion, node: node, err: ErrConnecting}
}

// Client returns the connection, or why the server cannot be reached. While there is none, pods may be out of date.
func (l *Link) Client() (*Client, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.client, l.err
}

// WriteEvent fails while the server cannot be reached.
func (l *Link) WriteEvent(ctx context.Context, event *corev1.Event) error {
	client, err := l.Client()
	if err != nil {
		return err
	}
	return client.WriteEvent(ctx, event)
}

// Node is the node's name.
func (l *Link) Node() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.node
}

// Verify has the link make sure that the server answers, as a watch on one that hangs is merely quiet.
func (l *Link) Verify() {
	select {
	case l.verify <- struct{}{}:
	default:
	}
}

type podName struct{ namespace, name, uid string }

// Confirm asks whether a pod that the list lacks is really gone. If it is, Pods.Absent follows. It never waits.
func (l *Link) Confirm(namespace, name, uid string) {
	select {
	case l.confirm <- podName{namespace, name, uid}:
	default: // the question comes again
	}
}

func (l *Link) confirmAll(ctx context.Context, client *Client, pods Pods) {
	for {
		select {
		case <-ctx.Done():
			return
		case pod := <-l.confirm:
			// A node is refused a pod that is not its own, also if there is no such pod. A list of that one name tells.
			one := fields.Set{"spec.nodeName": client.node, "metadata.name": pod.name}.String()
			var list corev1.PodList
			err := client.rest.Get().Namespace(pod.namespace).Resource("pods").Param("fieldSelector", one).Timeout(requestLimit).Do(ctx).Into(&list)
			if err == nil && !slices.ContainsFunc(list.Items, func(p corev1.Pod) bool { return string(p.UID) == pod.uid }) {
				pods.Absent(pod.uid)
			}
		}
	}
}

func (l *Link) set(client *Client, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.client, l.err = client, err
}

// Run keeps the link up until ctx ends.
func (l *Link) Run(ctx context.Context, pods Pods) {
	const shortest = 500 * time.Millisecond
	for pause := shortest; ctx.Err() == nil; {
		began := time.Now()
		id, err := l.identify()
		if err == nil {
			err = l.session(ctx, id, pods)
			pause = min(2*pause, longestPause)
		}
		l.set(nil, err)
		if time.Since(began) > time.Minute {
			pause = shortest
		}
		try.Sleep(ctx, wait.Jitter(pause, 0.25))
	}
}

func (l *Link) session(ctx context.Context, id Identity, pods Pods) error {
	client, err := Connect(id)
	if err != nil {
		return err
	}
	l.mu.Lock()
	l.node = client.node
	l.mu.Unlock()

	var list corev1.PodList
	if err := client.pods().Param("resourceVersion", l.version).Timeout(requestLimit).Do(ctx).Into(&list); err != nil {
		if apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
			l.version = liveVersion // etcd was restored from a backup. A stale list would pass for deletions.
		}
		return fmt.Errorf("listing the node's pods: %w", err)
	}
	// Under a wrong name the list is merely empty, and every pod on the node would seem to have been deleted.
	if _, err := client.Node(ctx); len(list.Items) == 0 && apierrors.IsNotFound(err) {
		return fmt.Errorf("%w; if the name is wrong, set nodeName", err)
	}
	l.version = list.ResourceVersion
	l.set(client, nil)
	l.replace(list.Items, pods)

	ctx, cancel := context.WithCancelCause(ctx)
	var checker sync.WaitGroup
	defer checker.Wait()
	defer cancel(nil)
	checker.Go(func() { cancel(l.check(ctx, client)) })
	checker.Go(func() { l.confirmAll(ctx, client, pods) })
	for {
		err := l.watch(ctx, client, pods)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			return fmt.Errorf("watching the node's pods: %w", err)
		}
		// The server ends each watch after a while. It also ends at once when the server has gone.
		l.Verify()
		try.Sleep(ctx, time.Second)
	}
}

// pods asks for the node's own pods, which are all that a node may see.
func (c *Client) pods() *rest.Request {
	return c.rest.Get().Resource("pods").Param("fieldSelector", fields.OneTermEqualSelector("spec.nodeName", c.node).String())
}

func (l *Link) replace(items []corev1.Pod, pods Pods) {
	before := l.known
	l.known = make(map[types.UID]*corev1.Pod, len(items))
	for i := range items {
		l.known[items[i].UID] = Trim(&items[i])
	}
	for uid, pod := range before {
		if l.known[uid] == nil {
			pods.Remove(pod)
		}
	}
	for _, pod := range l.known {
		pods.Set(pod)
	}
	pods.Complete()
}

func (l *Link) watch(ctx context.Context, client *Client, pods Pods) error {
	w, err := client.pods().Param("watch", "true").Param("allowWatchBookmarks", "true").Param("resourceVersion", l.version).Watch(ctx)
	if err != nil {
		return err
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		pod, ok := event.Object.(*corev1.Pod)
		if !ok {
			return apierrors.FromObject(event.Object)
		}
		l.version = pod.ResourceVersion
		switch event.Type {
		case watch.Added, watch.Modified:
			l.known[pod.UID] = Trim(pod)
			pods.Set(l.known[pod.UID])
		case watch.Deleted:
			delete(l.known, pod.UID)
			pods.Remove(Trim(pod))
		}
	}
	return nil
}

// check returns when the server, asked for a sign of life, does not answer.
func (l *Link) check(ctx context.Context, client *Client) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-l.verify:
		}
		err := client.rest.Get().AbsPath("/version").Timeout(checkLimit).Do(ctx).Error()
		if _, answered := errors.AsType[*apierrors.StatusError](err); err != nil && !answered {
			return fmt.Errorf("the API server does not answer: %w", err)
		}
		try.Sleep(ctx, checkEvery)
	}
}

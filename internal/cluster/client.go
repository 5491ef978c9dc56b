// Package cluster is the kubectl plugin's access to a cluster. It reads what the user may read, and says what more
// rights would add. All that it ever writes is the pod of --debug-node.
package cluster

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/crilens/crilens/internal/cluster/assess"
)

// Client reads one cluster as one user.
type Client struct {
	// ChartNamespace is the only one whose pods and images are taken for crilens's. Anyone may use the chart's labels.
	ChartNamespace string
	// Logs allows the messages of events and statuses to be quoted.
	Logs bool

	config *rest.Config
	core   coreclient.CoreV1Interface
	apps   appsclient.AppsV1Interface
}

// NewClient makes no request.
func NewClient(config *rest.Config, chartNamespace string) (*Client, error) {
	config = rest.CopyConfig(config)
	config.ContentType = runtime.ContentTypeProtobuf
	config.QPS = -1 // requests are made one after another
	core, err := coreclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	apps, err := appsclient.NewForConfig(config)
	return &Client{ChartNamespace: chartNamespace, config: config, core: core, apps: apps}, err
}

// each visits the items of a list page by page, and returns the version from which to watch it.
func each[Item, List runtime.Object](ctx context.Context, list func(context.Context, metav1.ListOptions) (List, error),
	options metav1.ListOptions, visit func(Item)) (version string, err error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		page, err := list(ctx, options)
		if err == nil {
			version = runtime.Object(page).(metav1.ListInterface).GetResourceVersion()
		}
		return page, err
	})
	pages.PageBufferSize = 0
	// With an allocation for each item, one that is kept does not keep its whole page.
	if err := pages.EachListItemWithAlloc(ctx, options, func(item runtime.Object) error {
		visit(item.(Item))
		return nil
	}); err != nil {
		return "", err
	}
	return version, nil
}

// Scope selects pods. An empty field selects all.
type Scope struct{ Namespace, Selector, Node string }

func (s Scope) String() string {
	text := "in all namespaces"
	if s.Namespace != "" {
		text = "in namespace " + s.Namespace
	}
	if s.Node != "" {
		text += " on node " + s.Node
	}
	if s.Selector != "" {
		text += " with " + s.Selector
	}
	return text
}

func (s Scope) options() metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: s.Selector, FieldSelector: equals("spec.nodeName", s.Node)}
}

// equals is the field selector for one value, or for all if that is empty.
func equals(field, value string) string {
	if value == "" {
		return ""
	}
	return fields.OneTermEqualSelector(field, value).String()
}

// EachPod visits the pods of a scope.
func (c *Client) EachPod(ctx context.Context, scope Scope, visit func(*corev1.Pod)) (version string, err error) {
	version, err = each(ctx, c.core.Pods(scope.Namespace).List, scope.options(), visit)
	if apierrors.IsForbidden(err) && scope.Namespace == "" {
		err = fmt.Errorf("%w\nName a namespace whose pods you may list, with -n", err)
	}
	return version, err
}

// EachNode visits one node, or all if name is empty.
func (c *Client) EachNode(ctx context.Context, name string, visit func(*corev1.Node)) error {
	_, err := each(ctx, c.core.Nodes().List, metav1.ListOptions{FieldSelector: equals("metadata.name", name)}, visit)
	return err
}

// EachNamespace visits all namespaces.
func (c *Client) EachNamespace(ctx context.Context, visit func(*corev1.Namespace)) error {
	_, err := each(ctx, c.core.Namespaces().List, metav1.ListOptions{}, visit)
	return err
}

// events lists the events that are wanted, oldest first.
func (c *Client) events(ctx context.Context, namespace, selector string, wanted func(*corev1.Event) bool) (events []*corev1.Event, err error) {
	_, err = each(ctx, c.core.Events(namespace).List, metav1.ListOptions{FieldSelector: selector}, func(e *corev1.Event) {
		if wanted(e) {
			events = append(events, e)
		}
	})
	slices.SortStableFunc(events, func(a, b *corev1.Event) int { return assess.LastSeen(a).Compare(assess.LastSeen(b)) })
	return events, err
}

// surroundings reads the events and the nodes of pods. Either may be refused or fail, which costs a note and not the answer.
func (c *Client) surroundings(ctx context.Context, scope Scope, u unsettled) (o assess.Objects, notes []string) {
	o = assess.Objects{Events: map[types.UID][]*corev1.Event{}, Nodes: map[string]assess.Node{}, LastStart: u.lastStart, Logs: c.Logs}
	pods := slices.Collect(maps.Values(u.pods))
	for _, pod := range pods {
		o.Events[assess.EventUID(pod)] = nil
	}
	// These reasons are most of a cluster's events, and explain nothing.
	selector := "involvedObject.kind=Pod,reason!=Scheduled,reason!=Created,reason!=Started"
	if len(pods) == 1 {
		scope.Namespace, selector = pods[0].Namespace, selector+","+equals("involvedObject.name", pods[0].Name)
	}
	if len(pods) > 0 {
		events, err := c.events(ctx, scope.Namespace, selector, func(e *corev1.Event) bool {
			_, wanted := o.Events[e.InvolvedObject.UID]
			return wanted
		})
		for _, e := range events {
			o.Events[e.InvolvedObject.UID] = append(o.Events[e.InvolvedObject.UID], e)
		}
		if err != nil {
			o.Events, notes = nil, append(notes, missing(err, "list events", "the kubelet's warnings, the steps and the exact ages"))
		}
	}
	if err := c.EachNode(ctx, scope.Node, func(node *corev1.Node) { o.Nodes[node.Name] = assess.NodeOf(node) }); err != nil {
		o.Nodes, notes = nil, append(notes, missing(err, "list nodes", "which nodes are unreachable, stalled or without crilens"))
	}
	o.Now = time.Now().UTC()
	return o, notes
}

// missing says what a request that did not succeed would have added.
func missing(err error, right, adds string) string {
	if apierrors.IsForbidden(err) {
		return fmt.Sprintf("the right to %s would add %s", right, adds)
	}
	return fmt.Sprintf("could not %s, for %s: %v", right, adds, err)
}

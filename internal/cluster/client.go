// Package cluster is the kubectl plugin's access to a cluster. It reads what the user may read, and says what more
// rights would add. All that it ever stores is the pod of --debug-node.
package cluster

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/view"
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
	// rights has the answers of may.
	rights map[authorizationv1.ResourceAttributes]bool
}

// NewClient makes no request.
func NewClient(config *rest.Config, chartNamespace string) (*Client, error) {
	config = rest.CopyConfig(config)
	config.ContentType = runtime.ContentTypeProtobuf
	config.QPS = -1 // requests are few, or made a bounded number at a time
	core, err := coreclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	apps, err := appsclient.NewForConfig(config)
	return &Client{ChartNamespace: chartNamespace, config: config, core: core, apps: apps, rights: map[authorizationv1.ResourceAttributes]bool{}}, err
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
type Scope struct{ Namespace, Selector, Node, Pod string }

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
	return metav1.ListOptions{LabelSelector: s.Selector, FieldSelector: cmp.Or(equals("metadata.name", s.Pod), equals("spec.nodeName", s.Node))}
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

// lister lists any resource of Kubernetes' own. api is such as "apis/apps/v1".
func (c *Client) lister(api, namespace, resource string) func(context.Context, metav1.ListOptions) (runtime.Object, error) {
	return func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return c.core.RESTClient().Get().AbsPath(api).Namespace(namespace).Resource(resource).VersionedParams(&options, scheme.ParameterCodec).Do(ctx).Get()
	}
}

// events lists them oldest first.
func (c *Client) events(ctx context.Context, namespace, selector string) (events []*corev1.Event, err error) {
	_, err = each(ctx, c.core.Events(namespace).List, metav1.ListOptions{FieldSelector: selector}, func(e *corev1.Event) { events = append(events, e) })
	slices.SortStableFunc(events, func(a, b *corev1.Event) int { return assess.LastSeen(a).Compare(assess.LastSeen(b)) })
	return events, err
}

// missing says what a request that did not succeed would have added.
func missing(err error, right, adds string) string {
	if apierrors.IsForbidden(err) {
		return fmt.Sprintf("the right to %s would add %s", right, adds)
	}
	return fmt.Sprintf("could not %s, for %s: %v", right, adds, err)
}

// may asks the API server, once, as "kubectl auth can-i" does. Without an answer, it supposes so.
func (c *Client) may(ctx context.Context, right authorizationv1.ResourceAttributes) bool {
	if _, known := c.rights[right]; !known {
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &right}}
		err := c.core.RESTClient().Post().AbsPath("apis/authorization.k8s.io/v1/selfsubjectaccessreviews").Body(review).Do(ctx).Into(review)
		c.rights[right] = err != nil || review.Status.Allowed
	}
	return c.rights[right]
}

// kubectlCommand captures the namespace, the verb and the resource of a command in advice.
var kubectlCommand = regexp.MustCompile(`^kubectl (?:-n (\S+) )?(get|describe|delete|logs|events) (\w+?)s?\b`)

// withhold takes a command out of the advice if this user may not run it. Across all namespaces, it asks for all at once.
func (c *Client) withhold(ctx context.Context, scope Scope, cause *view.Cause) {
	m := kubectlCommand.FindStringSubmatch(strings.Replace(cause.Command, " --for ", " ", 1))
	if m == nil {
		return
	}
	right := authorizationv1.ResourceAttributes{Verb: strings.Replace(m[2], "describe", "get", 1), Resource: strings.Replace(m[3], "pv", "persistentvolume", 1) + "s"}
	right.Group = map[string]string{"jobs": "batch", "poddisruptionbudgets": "policy", "leases": "coordination.k8s.io", "volumeattachments": "storage.k8s.io"}[right.Resource]
	if scope.Namespace != "" {
		right.Namespace = m[1]
	}
	switch m[2] {
	case "logs":
		right.Verb, right.Resource, right.Subresource = "get", "pods", "log"
	case "events":
		right.Verb, right.Resource = "list", "events"
	}
	if !c.may(ctx, right) {
		advice, _, _ := strings.Cut(cause.Advice, " (from anywhere)")
		cause.Advice, cause.Command = fmt.Sprintf("%s (that takes the right to %s %s)", advice, right.Verb, path.Join(right.Resource, right.Subresource)), ""
	}
}

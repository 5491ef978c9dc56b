package cluster

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/view"
)

// A survey is what has been read for one answer. It keeps only the pods that something may be holding up, so memory does
// not grow with the healthy ones. The number of its requests does not grow with the others.
type survey struct {
	assess.Objects
	*Client
	scope Scope
	pods  map[types.UID]*corev1.Pod
	total int
	// workloads are those that lack pods or have failed. A request that is refused or fails costs a note, not the answer.
	workloads []assess.Workload
	notes     []string
	nodesErr  error
}

func (c *Client) newSurvey(ctx context.Context, scope Scope) *survey {
	s := &survey{Client: c, scope: scope, pods: map[types.UID]*corev1.Pod{}}
	s.Objects = assess.Objects{LastStart: map[string]time.Time{}, Newest: map[view.Owner]time.Time{}, Recovered: map[view.Owner]time.Time{}, Logs: c.Logs}
	s.readNodes(ctx)
	return s
}

// readNodes reports whether a node has been cordoned since the last time, so that pods are missing.
func (s *survey) readNodes(ctx context.Context) (cordoned bool) {
	nodes := map[string]assess.Node{}
	s.nodesErr = s.EachNode(ctx, s.scope.Node, func(node *corev1.Node) {
		nodes[node.Name] = assess.NodeOf(node)
		cordoned = cordoned || node.Spec.Unschedulable && !s.Nodes[node.Name].Cordoned
	})
	if s.Nodes = nodes; s.nodesErr != nil {
		s.Nodes = nil
	}
	return cordoned && s.nodesErr == nil
}

func (s *survey) note(pod *corev1.Pod) {
	s.total++
	family, made := assess.Family(assess.OwnerOf(pod)), pod.CreationTimestamp.Time
	if s.Newest[family] = assess.Later(s.Newest[family], made); assess.AtGoal(pod) {
		s.Recovered[family] = assess.Later(s.Recovered[family], made)
		// A pod on the host's network runs no CNI plugin, and so shows nothing about the others.
		if !pod.Spec.HostNetwork {
			s.LastStart[pod.Spec.NodeName] = assess.Later(s.LastStart[pod.Spec.NodeName], assess.TrueSince(pod, corev1.PodReadyToStartContainers))
		}
		if kube.PodStuckOf(pod).Type == "" && !evidence.Restarted(pod) && !s.Nodes[pod.Spec.NodeName].Cordoned {
			delete(s.pods, pod.UID)
			return
		}
	}
	pod.ManagedFields = nil
	s.pods[pod.UID] = pod
}

// readEvents reads those of the pods, and makes ready to read whatever their waits lead to.
func (s *survey) readEvents(ctx context.Context) {
	s.Events, s.notes = map[types.UID][]*corev1.Event{}, nil
	// These reasons are most of a cluster's events, and explain nothing.
	namespace, selector := s.scope.Namespace, "involvedObject.kind=Pod,reason!=Scheduled,reason!=Created,reason!=Started"
	for _, pod := range s.pods {
		if s.Events[assess.EventUID(pod)] = nil; len(s.pods) == 1 {
			namespace, selector = pod.Namespace, selector+","+equals("involvedObject.name", pod.Name)
		}
	}
	events := func(namespace, selector string, wanted func(*corev1.Event) bool) assess.Lazy[*corev1.Event] {
		return sync.OnceValue(func() []*corev1.Event {
			events, err := s.events(ctx, namespace, selector, wanted)
			s.lacks(err, "list events", "what the kubelet and the controllers report, the steps and the exact ages")
			return events
		})
	}
	if len(s.pods) > 0 {
		for _, e := range events(namespace, selector, func(e *corev1.Event) bool { _, wanted := s.Events[e.InvolvedObject.UID]; return wanted })() {
			s.Events[e.InvolvedObject.UID] = append(s.Events[e.InvolvedObject.UID], e)
		}
	}
	namespace = s.scope.Namespace
	s.ClaimEvents, s.FailedCreates = events(namespace, "involvedObject.kind=PersistentVolumeClaim", nil), events(namespace, "reason=FailedCreate", nil)
	s.Claims = lazily[*corev1.PersistentVolumeClaim](ctx, s, "api/v1", namespace, "persistentvolumeclaims", "why a claim is not bound")
	s.Peers = lazily[*corev1.Pod](ctx, s, "api/v1", namespace, "pods", "the pods that use up a budget")
	s.Budgets = lazily[*policyv1.PodDisruptionBudget](ctx, s, "apis/policy/v1", namespace, "poddisruptionbudgets", "what blocks an eviction")
	s.Leases = lazily[*coordinationv1.Lease](ctx, s, "apis/coordination.k8s.io/v1", metav1.NamespaceSystem, "leases", "whether the scheduler runs")
	s.Now = time.Now().UTC()
}

func lazily[Item runtime.Object](ctx context.Context, s *survey, api, namespace, resource, adds string) assess.Lazy[Item] {
	return sync.OnceValue(func() []Item {
		items := []Item{}
		if _, err := each(ctx, s.lister(api, namespace, resource), metav1.ListOptions{}, func(item Item) { items = append(items, item) }); err != nil {
			s.lacks(err, "list "+resource, adds)
			return nil
		}
		return items
	})
}

// eachWorkload visits those of one of Kubernetes' own kinds.
func (s *survey) eachWorkload(ctx context.Context, kind string, options metav1.ListOptions, visit func(assess.Workload)) error {
	api := "apis/apps/v1"
	if strings.HasSuffix(kind, "job") {
		api = "apis/batch/v1"
	}
	_, err := each(ctx, s.lister(api, s.scope.Namespace, kind+"s"), options, func(object runtime.Object) { visit(assess.WorkloadOf(object)) })
	return err
}

// lacks notes, once, what a request that did not succeed would have added.
func (s *survey) lacks(err error, right, adds string) {
	if err != nil && !slices.Contains(s.notes, missing(err, right, adds)) {
		s.notes = append(s.notes, missing(err, right, adds))
	}
}

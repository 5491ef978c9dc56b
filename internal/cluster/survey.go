package cluster

import (
	"context"
	"slices"
	"sort"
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
	// arrived has every pod that was noted, and whether it is where goal wants it.
	arrived map[types.UID]bool
	goal    func(*corev1.Pod) bool
	// workloads are those that lack pods or have failed. A request that is refused or fails costs a note, not the answer.
	workloads           []assess.Workload
	notes               []string
	nodesErr, eventsErr error
}

func (c *Client) newSurvey(ctx context.Context, scope Scope) *survey {
	s := &survey{Client: c, scope: scope, pods: map[types.UID]*corev1.Pod{}, arrived: map[types.UID]bool{}, goal: assess.AtGoal}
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

// lacksNode reports whether the scope's node is known not to exist.
func (s *survey) lacksNode() bool { return s.Nodes != nil && len(s.Nodes) == 0 }

func (s *survey) note(pod *corev1.Pod) {
	s.arrived[pod.UID] = s.goal(pod)
	family, made := view.OwnerOf(pod).Family(), pod.CreationTimestamp.Time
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

// podEvents leaves out the reasons that are most of a cluster's events, and explain nothing.
const podEvents = "involvedObject.kind=Pod,reason!=Scheduled,reason!=Created,reason!=Started"

// readEvents reads those of the pods, and makes ready to read whatever their waits lead to.
func (s *survey) readEvents(ctx context.Context) {
	namespace, selector := s.scope.Namespace, podEvents
	for _, pod := range s.pods {
		if len(s.pods) == 1 {
			namespace, selector = pod.Namespace, selector+","+equals("involvedObject.name", pod.Name)
		}
	}
	if len(s.pods) > 0 {
		s.listEvents(ctx, namespace, selector)
	}
	s.readOnDemand(ctx)
}

func (s *survey) listEvents(ctx context.Context, namespace, selector string) (version string) {
	s.Events = map[types.UID][]*corev1.Event{}
	for _, pod := range s.pods {
		s.Events[assess.EventUID(pod)] = nil
	}
	version, s.eventsErr = each(ctx, s.core.Events(namespace).List, metav1.ListOptions{FieldSelector: selector}, func(e *corev1.Event) {
		if _, wanted := s.Events[e.InvolvedObject.UID]; wanted {
			s.noteEvent(e, false)
		}
	})
	return version
}

// noteEvent keeps a pod's events in order, each in its latest version.
func (s *survey) noteEvent(e *corev1.Event, deleted bool) {
	uid := e.InvolvedObject.UID
	events := slices.DeleteFunc(s.Events[uid], func(old *corev1.Event) bool { return old.Name == e.Name })
	if !deleted {
		at := sort.Search(len(events), func(i int) bool { return assess.LastSeen(events[i]).After(assess.LastSeen(e)) })
		events = slices.Insert(events, at, e)
	}
	if s.Events[uid] = events; len(events) == 0 {
		delete(s.Events, uid)
	}
}

// readOnDemand forgets the objects that waits have led to, so that each is read again when an answer needs it.
func (s *survey) readOnDemand(ctx context.Context) {
	const eventsAdd = "what the kubelet and the controllers report, the steps and the exact ages"
	namespace := s.scope.Namespace
	events := func(selector string) assess.Lazy[*corev1.Event] {
		return sync.OnceValue(func() []*corev1.Event {
			events, err := s.events(ctx, namespace, selector)
			s.lacks(err, "list events", eventsAdd)
			return events
		})
	}
	s.notes = nil
	s.lacks(s.eventsErr, "list events", eventsAdd)
	s.ClaimEvents, s.FailedCreates = events("involvedObject.kind=PersistentVolumeClaim"), events("reason=FailedCreate")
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

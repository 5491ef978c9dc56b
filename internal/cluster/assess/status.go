package assess

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/diagnose"
	"github.com/crilens/crilens/internal/view"
)

// Status orders the pods and groups them by cause. With allNodes it also has troubled nodes on which none of them is.
func (o Objects) Status(pods []view.ClusterPod, workloads []Workload, allNodes bool) view.ClusterStatus {
	st := view.ClusterStatus{
		SchemaVersion: view.SchemaVersion, Time: o.Now,
		NodeCauses: []view.ClusterNodeCause{}, Pods: append([]view.ClusterPod{}, pods...),
	}
	rank := func(p view.ClusterPod) int {
		return slices.Index([]bool{p.OverBudget, p.Cause != nil && !p.Finished, p.Cause != nil, true}, true)
	}
	slices.SortFunc(st.Pods, func(a, b view.ClusterPod) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), a.Since.Compare(b.Since), cmp.Compare(a.Ref.Namespace, b.Ref.Namespace), cmp.Compare(a.Ref.Name, b.Ref.Name))
	})
	st.Causes = group(st.Pods)
	explained := map[view.Owner]bool{}
	for _, pod := range pods {
		explained[pod.Owner] = true
	}
	for _, w := range workloads {
		g, blocked := o.workloadCause(w, explained[w.Owner])
		if w.Failed() && o.Now.Sub(g.Since) > time.Hour && o.Newest[w.Owner.Family()].After(g.Since) {
			continue // a later run has taken its place
		}
		if blocked || !explained[w.Owner] {
			st.Goals = append(st.Goals, w.Goal)
		}
		if i := slices.IndexFunc(st.Causes, func(other view.CauseGroup) bool { return other.Summary == g.Summary }); blocked && i >= 0 {
			st.Causes[i].Owners = append(st.Causes[i].Owners, w.Owner)
		} else if blocked && w.Failed() {
			st.Causes = append(st.Causes, g)
		} else if blocked {
			st.Causes = slices.Insert(st.Causes, 0, g)
		}
	}

	hosts, warned := map[string]bool{}, map[string]bool{}
	for _, pod := range pods {
		hosts[pod.Node], warned[pod.Node] = true, warned[pod.Node] || pod.Warned || pod.Step != ""
	}
	for _, name := range slices.Sorted(maps.Keys(o.Nodes)) {
		if cause, ok := o.nodeCause(name, warned[name]); ok && (allNodes || hosts[name]) {
			st.NodeCauses = append(st.NodeCauses, view.ClusterNodeCause{Node: name, NodeCause: cause})
		}
	}
	return st
}

// deletionClause ends the summary for a pod that has been deleted meanwhile.
const deletionClause = "; this holds up the pod's deletion"

// measurement is a part of a summary that differs among pods with one culprit, unlike a name, a port or an exit code: a
// figure, an ID, and how far a failing call or container has come.
var measurement = regexp.MustCompile(`[ (]\d[\d.]*(?:(?:ms|[hms])[\d.hms]*\b|%| (?:[KMGT]iB|B|Ki|bytes?|files?|restarts?|attempts?|times?|pods?)\b)|` +
	`\b[0-9a-f]{12}\b|^\w+ failed, and the kubelet \w+ \w+ again|^the call has failed \d+ times in a row|` + diagnose.BackOffClause)

// group puts together the pods whose causes differ only in measurements, in the order of their first pods.
func group(pods []view.ClusterPod) []view.CauseGroup {
	type key struct {
		code    view.Code
		summary string
	}
	groups, index := []view.CauseGroup{}, map[key]int{}
	for _, pod := range pods {
		if pod.Cause == nil {
			continue
		}
		cause := *pod.Cause
		cause.Summary = strings.TrimSuffix(cause.Summary, deletionClause)
		k := key{cause.Code, measurement.ReplaceAllString(cause.Summary, "")}
		switch cause.Code {
		case "step-failed":
			k.code = "retry-loop"
		case "pull-queued":
			k.summary = pod.Node // each has one queue
		}
		if _, known := index[k]; !known {
			index[k] = len(groups)
			groups = append(groups, view.CauseGroup{NodeCause: view.NodeCause{Cause: cause, Step: pod.Step, Since: pod.Since}})
		}
		g := &groups[index[k]]
		g.Pods = append(g.Pods, pod.Ref)
		if pod.Owner != (view.Owner{}) && !slices.Contains(g.Owners, pod.Owner) {
			g.Owners = append(g.Owners, pod.Owner)
		}
		if i, has := slices.BinarySearch(g.Nodes, pod.Node); !has && pod.Node != "" {
			g.Nodes = slices.Insert(g.Nodes, i, pod.Node)
		}
	}
	return groups
}

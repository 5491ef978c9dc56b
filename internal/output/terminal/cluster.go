package terminal

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// These are functions because the linker may keep a type's exported methods, and only the kubectl plugin needs them.

// maxNames bounds each list of workloads or nodes; the JSON has them all.
const maxNames = 6

// ClusterStatus writes an entry for each cause, with the workloads and nodes that it holds up.
func ClusterStatus(s Screen, st view.ClusterStatus) error {
	p := s.page()
	p.clusterStatus(st)
	return s.write(p)
}

// ShowCluster shows the next status of a cluster.
func ShowCluster(w *Watch, st view.ClusterStatus) error {
	if w.screen.Size != nil {
		p := w.frame()
		p.clusterStatus(st)
		return w.redraw(p)
	}
	flat := view.Status{Header: view.Header{Time: st.Time, Notes: st.Notes}}
	for _, c := range st.NodeCauses {
		flat.NodeCauses = append(flat.NodeCauses, c.NodeCause)
	}
	for _, pod := range st.Pods {
		flat.Pods = append(flat.Pods, pod.Pod)
	}
	return w.printChanges(clusterSummary(st), flat)
}

// Workload writes, for each cause that holds up a workload, the explanation of its first pod.
func Workload(s Screen, st view.ClusterStatus, verbose bool) error {
	head := s.page()
	head.wrap(nil, 2, styled(bold, clusterSummary(st)))
	if err := s.write(head); err != nil {
		return err
	}
	pods := byRef(st.Pods)
	for _, group := range st.Causes {
		p := s.page()
		p.add()
		p.add(styled(dim, strings.Repeat("─", p.width)))
		p.field("Affects", styled(plain, count(len(group.Pods), "pod")+onNodes(group.Nodes)))
		p.add()
		if err := s.write(p); err != nil {
			return err
		}
		if err := s.Explain(pods[group.Pods[0]].Explanation, verbose); err != nil {
			return err
		}
	}
	tail := s.page()
	tail.add()
	tail.workloads("Under way", underWay(st), st)
	tail.notes(st.Notes)
	if len(tail.lines) == 1 {
		return nil
	}
	return s.write(tail)
}

func (p *page) clusterStatus(st view.ClusterStatus) {
	p.wrap(nil, 2, styled(bold, clusterSummary(st)))
	for i, c := range st.NodeCauses {
		if i == 0 {
			p.section()
		}
		if i == maxNames {
			p.field("", styled(dim, "… "+count(len(st.NodeCauses)-i, "node")+" more"))
			break
		}
		p.cause("Node", c.Cause, alert)
	}
	pods := byRef(st.Pods)
	for _, group := range st.Causes {
		var members []view.ClusterPod
		for _, ref := range group.Pods {
			members = append(members, pods[ref])
		}
		p.section()
		p.cause("Cause", group.Cause, urgency(members[0].Pod))
		p.workloads("Pods", members, st)
		if len(group.Nodes) > 0 {
			p.field("Nodes", styled(plain, safetext.Some(group.Nodes, maxNames)))
		}
		p.advice(group.Cause)
	}
	if moving := underWay(st); len(moving) > 0 {
		p.section()
		p.workloads("Under way", moving, st)
	}
	if len(st.Causes) > 0 {
		first := st.Causes[0].Pods[0]
		p.section()
		p.add(styled(dim, "For the evidence: "), styled(plain, "kubectl crilens explain -n "+first.Namespace+" "+first.Name))
	}
	p.notes(st.Notes)
}

// workloads adds a line for each workload, or pod without one, with the age and step of its first pod.
func (p *page) workloads(label string, pods []view.ClusterPod, st view.ClusterStatus) {
	name := func(pod view.ClusterPod) string {
		if pod.Owner == (view.Owner{}) {
			return pod.Ref.String()
		}
		return fmt.Sprintf("%s/%s (%s)", pod.Owner.Namespace, pod.Owner.Name, pod.Owner.Kind)
	}
	var firsts []view.ClusterPod
	members := map[string]int{}
	for _, pod := range pods {
		if members[name(pod)]++; members[name(pod)] == 1 {
			firsts = append(firsts, pod)
		}
	}
	for _, pod := range firsts[:min(len(firsts), maxNames)] {
		text := state(pod.Pod)
		if lasted := age(pod.Pod, st.Time); lasted != "" {
			text = lasted + " " + cmp.Or(waiting(pod.Pod), "in "+string(pod.Step))
		}
		if pod.Owner != (view.Owner{}) {
			text = count(members[name(pod)], "pod") + ", " + text
		}
		p.field(label, styled(plain, name(pod)+": "+text))
		label = ""
	}
	if len(firsts) > maxNames {
		p.field("", styled(dim, fmt.Sprintf("… and %d more; %s in all", len(firsts)-maxNames, count(len(pods), "pod"))))
	}
}

// clusterSummary is such as "30 pods stuck, 1 under way in namespace shop".
func clusterSummary(st view.ClusterStatus) string {
	var stuck, failing, moving int
	for _, pod := range st.Pods {
		switch {
		case pod.OverBudget:
			stuck++
		case pod.Cause != nil:
			failing++
		default:
			moving++
		}
	}
	return cmp.Or(tally(stuck, failing, moving, 0), "No pod is stuck, starting or stopping") + " " + st.Scope
}

func underWay(st view.ClusterStatus) []view.ClusterPod {
	return slices.DeleteFunc(slices.Clone(st.Pods), func(pod view.ClusterPod) bool { return pod.Cause != nil })
}

func byRef(pods []view.ClusterPod) map[view.PodRef]view.ClusterPod {
	found := make(map[view.PodRef]view.ClusterPod, len(pods))
	for _, pod := range pods {
		found[pod.Ref] = pod
	}
	return found
}

func onNodes(nodes []string) string {
	if len(nodes) == 0 {
		return ""
	}
	return " on " + safetext.Some(nodes, maxNames)
}

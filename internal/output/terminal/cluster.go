package terminal

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// These are functions because the linker may keep a type's exported methods, and only the kubectl plugin needs them.

// These bound each list of workloads or nodes, and that of pods; the JSON has them all.
const maxNames, maxUnderWay = 6, 30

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
	return w.printChanges(clusterSummary(st), "", flatten(st))
}

// flatten leaves what a line for each change is made of.
func flatten(st view.ClusterStatus) view.Status {
	flat := view.Status{Header: view.Header{Time: st.Time, Notes: st.Notes}}
	for _, c := range st.NodeCauses {
		flat.NodeCauses = append(flat.NodeCauses, c.NodeCause)
	}
	for _, c := range st.Causes {
		if len(c.Pods) == 0 {
			flat.Notes = append(flat.Notes, fmt.Sprintf("%s/%s: %s: %s", c.Owners[0].Namespace, c.Owners[0].Name, c.Code, c.Summary))
		}
	}
	for _, pod := range st.Pods {
		flat.Pods = append(flat.Pods, pod.Pod)
	}
	return flat
}

// Workload writes, for each cause that holds up a workload, the explanation of its first pod.
func Workload(s Screen, st view.ClusterStatus, verbose bool) error {
	head := s.page()
	head.wrap(nil, 2, styled(bold, clusterSummary(st)))
	head.nodeCauses(st)
	if err := s.write(head); err != nil {
		return err
	}
	pods := byRef(st.Pods)
	for _, group := range st.Causes {
		p := s.page()
		p.add()
		p.add(styled(dim, strings.Repeat("─", p.width)))
		if len(group.Pods) == 0 {
			p.cause("Cause", group.Cause, alert)
			p.grounds(group.Cause, len(group.Evidence))
			p.advice(group.Cause)
		} else {
			var names []string
			for _, pod := range group.Pods {
				names = append(names, pod.Name)
			}
			p.field("Affects", styled(plain, count(len(names), "pod")+onNodes(group.Nodes)+": "+safetext.Some(names, maxNames)))
			p.add()
		}
		err := s.write(p)
		if err == nil && len(group.Pods) > 0 {
			err = s.Explain(pods[group.Pods[0]].Explanation, verbose)
		}
		if err != nil {
			return err
		}
	}
	tail := s.page()
	tail.add()
	for i, pod := range underWay(st) {
		if i == maxUnderWay {
			tail.field("", styled(dim, fmt.Sprintf("… and %d more", len(underWay(st))-i)))
			break
		}
		tail.field([]string{"Under way", ""}[min(i, 1)], styled(plain, pod.Ref.String()+": "+strings.TrimPrefix(inStep(pod.Pod, st.Time)+": "+pod.Doing, ": ")))
	}
	tail.notes(st.Notes)
	if len(tail.lines) == 1 {
		return nil
	}
	return s.write(tail)
}

func (p *page) nodeCauses(st view.ClusterStatus) {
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
}

func (p *page) clusterStatus(st view.ClusterStatus) {
	p.wrap(nil, 2, styled(bold, clusterSummary(st)))
	p.nodeCauses(st)
	pods := byRef(st.Pods)
	for _, group := range st.Causes {
		var members []view.ClusterPod
		for _, ref := range group.Pods {
			members = append(members, pods[ref])
		}
		p.section()
		p.cause("Cause", group.Cause, urgency(view.Pod{OverBudget: !group.Failing}))
		if len(members) == 0 {
			p.goals("Workload", st, func(g view.Goal) bool { return slices.Contains(group.Owners, g.Owner) })
		}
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
	p.section()
	p.goals("Waiting", st, func(g view.Goal) bool {
		return !slices.ContainsFunc(st.Causes, func(c view.CauseGroup) bool { return slices.Contains(c.Owners, g.Owner) })
	})
	if len(st.Pods) > 0 && st.Pods[0].Cause != nil {
		first := st.Pods[0].Ref
		p.section()
		p.add(styled(dim, "For the evidence: "), styled(plain, "kubectl crilens explain -n "+first.Namespace+" "+first.Name))
	}
	p.notes(st.Notes)
}

func (p *page) goals(label string, st view.ClusterStatus, wanted func(view.Goal) bool) {
	goals := slices.DeleteFunc(slices.Clone(st.Goals), func(g view.Goal) bool { return !wanted(g) })
	for _, g := range goals[:min(len(goals), maxNames)] {
		p.field(label, styled(plain, fmt.Sprintf("%s/%s (%s) %s", g.Namespace, g.Name, g.Kind, g.State)))
		label = ""
	}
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
		text := cmp.Or(inStep(pod.Pod, st.Time), state(pod.Pod))
		if pod.Progress != nil {
			text += ", " + progressText(pod.Progress)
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
	text := tally(stuck, failing, moving, 0)
	switch {
	case st.Scope == "":
		return strings.TrimSuffix(goalText(st)+": "+text, ": ")
	case len(st.Goals) > 0:
		text = strings.TrimPrefix(text+", "+count(len(st.Goals), "workload")+" held up", ", ")
	}
	return cmp.Or(text, "No pod is stuck, starting or stopping") + " " + st.Scope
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

// goalText is such as "deployment/web has 1 of 2 pods Ready".
func goalText(st view.ClusterStatus) string {
	return fmt.Sprintf("%s/%s %s", strings.ToLower(st.Goals[0].Kind), st.Goals[0].Name, st.Goals[0].State)
}

// inStep is such as "41s in RunPodSandbox", or empty if that is not known.
func inStep(pod view.Pod, now time.Time) string {
	if age(pod, now) == "" {
		return ""
	}
	return age(pod, now) + " " + cmp.Or(waiting(pod), "in "+string(pod.Step))
}

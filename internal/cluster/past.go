package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/exec"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/output/starts"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
)

// This file has the questions about the past. Each node keeps its own, so the chart's pods are asked.

// ErrNoChart is wrapped by the error for a question that no node could be asked.
var ErrNoChart = errors.New("no node could be asked")

// unasked returns an error if not one node has answered.
func (c *Client) unasked(p poll, answers int, err error) error {
	for _, failure := range p.failures {
		err = cmp.Or(err, failure)
	}
	switch {
	case answers > 0:
		return nil
	case apierrors.IsForbidden(err) || err != nil && strings.Contains(err.Error(), "forbidden"):
		return fmt.Errorf("%w, as that takes the right to list and exec into the pods of namespace %s", ErrNoChart, c.ChartNamespace)
	case err == nil:
		return fmt.Errorf("%w, as namespace %s has no pod of crilens's chart for that; on a node, ask crilens itself", ErrNoChart, c.ChartNamespace)
	}
	return fmt.Errorf("%w: %w", ErrNoChart, err)
}

func pastArgs(command string, scope Scope, since time.Time) []string {
	return []string{command, "--since=" + since.UTC().Format(time.RFC3339), "--namespace=" + scope.Namespace}
}

func header(scope Scope) view.Header {
	return view.Header{SchemaVersion: view.SchemaVersion, Node: scope.Node, Time: time.Now()}
}

// Starts sums up the starts that the nodes have recorded.
func (c *Client) Starts(ctx context.Context, scope Scope, q starts.Query) (view.Starts, error) {
	all, answers := view.StartList{Header: header(scope)}, 0
	p, err := askChart(ctx, c, scope.Node, func(_ string, list view.StartList) {
		all.Starts, all.Notes = append(all.Starts, list.Starts...), append(all.Notes, onNode(list.Header)...)
		answers++
	}, append(pastArgs("starts", scope, q.Earliest()), "--each")...)
	all.Notes = append(all.Notes, p.notes()...)
	return q.Answer(all), cmp.Or(ctx.Err(), c.unasked(p, answers, err))
}

func onNode(h view.Header) (notes []string) {
	for _, note := range h.Notes {
		notes = append(notes, h.Node+": "+note)
	}
	return notes
}

// History lists the slow steps that the nodes have recorded or, if none can be asked, those that the events still hold.
func (c *Client) History(ctx context.Context, scope Scope, since time.Time) (view.History, error) {
	h, answers := view.History{Header: header(scope), Steps: []view.SlowStep{}}, 0
	p, err := askChart(ctx, c, scope.Node, func(node string, own view.History) {
		for _, list := range [][]view.SlowStep{own.Steps, own.Cuts} {
			for i := range list {
				list[i].Node = node
			}
		}
		h.Steps, h.Cuts, h.Notes = append(h.Steps, own.Steps...), append(h.Cuts, own.Cuts...), append(h.Notes, onNode(own.Header)...)
		answers++
	}, pastArgs("history", scope, since)...)
	if h.Notes = append(h.Notes, p.notes()...); answers == 0 {
		h.Source, h.Notes = view.API, []string{"this is what the events still hold, which is about an hour: " + c.unasked(p, 0, err).Error()}
		events, err := c.events(ctx, scope.Namespace, "source=crilens,involvedObject.kind=Pod")
		if err != nil {
			return h, err
		}
		h.Steps = slices.DeleteFunc(assess.SlowSteps(events), func(s view.SlowStep) bool { return s.End().Before(since) || scope.Node != "" && s.Node != scope.Node })
		if scope.Node != "" && len(h.Steps) == 0 && c.newSurvey(ctx, scope).lacksNode() {
			return h, fmt.Errorf("the cluster has no node %q", scope.Node)
		}
	}
	for _, list := range [][]view.SlowStep{h.Steps, h.Cuts} {
		slices.SortStableFunc(list, func(a, b view.SlowStep) int { return a.Since.Compare(b.Since) })
	}
	h.Totals = view.Totals(h.Steps)
	return h, ctx.Err()
}

// lastNode is the node of the latest pod with that name, by the pod or else by its events; empty if neither tells.
func (c *Client) lastNode(ctx context.Context, namespace, name string) (node string, slow []view.SlowStep) {
	events, _ := c.events(ctx, namespace, "involvedObject.kind=Pod,"+equals("involvedObject.name", name)) // without them, all nodes are asked
	for _, e := range events {
		node = cmp.Or(e.Source.Host, node)
	}
	_, _ = c.EachPod(ctx, Scope{Namespace: namespace, Pod: name}, func(pod *corev1.Pod) { node = pod.Spec.NodeName })
	return node, assess.SlowSteps(events)
}

// explainDeleted asks the nodes about a pod that the API server no longer has, and falls back on its events.
func (c *Client) explainDeleted(ctx context.Context, namespace, name string, detail Detail) (answer view.ClusterPod, _ error) {
	node, slow := c.lastNode(ctx, namespace, name)
	began := func(e view.Explanation) time.Time { return append(e.Timeline, view.Step{})[0].Start }
	p, _ := askChart(ctx, c, node, func(_ string, e view.Explanation) {
		if answer.Source == "" || began(e).After(began(answer.Explanation)) {
			answer.Explanation = e
		}
	}, "explain", fmt.Sprintf("--verbose=%t", detail.Verbose), "--", namespace+"/"+name)
	// A node that knows no such pod has answered too.
	maps.DeleteFunc(p.failures, func(_ string, err error) bool { return errors.As(err, new(exec.CodeExitError)) })
	switch {
	case answer.Source != "":
	case len(slow) > 0:
		last := slow[len(slow)-1]
		answer.Header = view.Header{SchemaVersion: view.SchemaVersion, Node: last.Node, Source: view.API, Time: time.Now(), Notes: []string{"this is what the pod's events still hold"}}
		answer.Pod, answer.History = view.Pod{Ref: last.Ref, State: evidence.PodGone, Cause: &last.Cause}, slow
	default:
		return answer, errors.New(strings.Join(append([]string{
			fmt.Sprintf("no pod %q in namespace %s; a workload is named as in deploy/%s", name, namespace, safetext.Name(name)),
		}, p.notes()...), "\n"))
	}
	answer.Notes = append(answer.Notes, p.notes()...)
	return answer, nil
}

// Report joins the reports of a pod's node, of the scope's node, or of all. The notes are not in it, as they name nodes.
func (c *Client) Report(ctx context.Context, scope Scope, anonymize bool) (markdown string, notes []string, err error) {
	args := []string{"report", "--file=-", fmt.Sprintf("--anonymize=%t", anonymize)}
	if scope.Pod != "" {
		node, _ := c.lastNode(ctx, scope.Namespace, scope.Pod)
		if scope.Node, args = cmp.Or(scope.Node, node), append(args, "--", scope.Namespace+"/"+scope.Pod); scope.Node == "" {
			return "", nil, fmt.Errorf("nothing tells on which node pod %q of namespace %s is or was; name that with --node", scope.Pod, scope.Namespace)
		}
	}
	reports := map[string]string{}
	p, err := c.runInChart(ctx, scope.Node, reportLimit, args, func(node string, out []byte) (func(), error) {
		return func() { reports[node] = string(out) }, nil
	})
	var all strings.Builder
	for _, node := range slices.Sorted(maps.Keys(reports)) {
		all.WriteString(reports[node] + "\n")
	}
	return all.String(), p.notes(), cmp.Or(ctx.Err(), c.unasked(p, len(reports), err))
}

package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/dustin/go-humanize/english"

	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	chartSelector  = "app.kubernetes.io/name=crilens"
	chartContainer = "crilens"
	// execLimit allows for a snapshot, and reportLimit for a report. An exec goes through the runtime, which may be what hangs.
	execLimit, reportLimit = 20 * time.Second, 35 * time.Second
	// maxExecs is how many nodes are asked at a time.
	maxExecs = 16
)

// A poll is how the chart's pods took a question.
type poll struct {
	// any is set if there is such a pod. failures has, by node, why one gave no answer.
	any      bool
	failures map[string]error
}

// notes name the nodes that gave no answer.
func (p poll) notes() []string {
	if len(p.failures) == 0 {
		return nil
	}
	nodes := slices.Sorted(maps.Keys(p.failures))
	return []string{safetext.Line(fmt.Sprintf("no answer from %s: %s; %s: %v", english.Plural(len(nodes), "node", ""), strings.Join(nodes, ", "), nodes[0], p.failures[nodes[0]]), 4*safetext.MaxMessage)}
}

// askChart runs a crilens command in the chart's pod on a node, or with none on every node. It passes each decoded
// answer to take, one at a time.
func askChart[Answer any](ctx context.Context, c *Client, node string, take func(node string, answer Answer), args ...string) (poll, error) {
	return c.runInChart(ctx, node, execLimit, asJSON(args), func(node string, out []byte) (func(), error) {
		var answer Answer
		err := json.Unmarshal(out, &answer)
		return func() { take(node, answer) }, err
	})
}

// runInChart has read decode each pod's output, side by side. What that returns is called for one node at a time.
func (c *Client) runInChart(ctx context.Context, node string, limit time.Duration, args []string, read func(node string, out []byte) (take func(), err error)) (poll, error) {
	agents := map[string]*corev1.Pod{}
	_, err := c.EachPod(ctx, Scope{Namespace: c.ChartNamespace, Selector: chartSelector, Node: node}, func(pod *corev1.Pod) {
		if agents[pod.Spec.NodeName] == nil || pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil {
			agents[pod.Spec.NodeName] = pod
		}
	})
	p := poll{any: len(agents) > 0, failures: map[string]error{}}
	var mu sync.Mutex
	var execs errgroup.Group
	execs.SetLimit(maxExecs)
	for node, agent := range agents {
		execs.Go(func() error {
			var take func()
			out, err := c.exec(ctx, agent, limit, args)
			if err == nil {
				take, err = read(node, out)
			}
			mu.Lock()
			defer mu.Unlock()
			if p.failures[node] = err; err == nil {
				delete(p.failures, node)
				take()
			}
			return nil
		})
	}
	return p, cmp.Or(execs.Wait(), err, ctx.Err())
}

// exec runs a crilens command in one of the chart's pods.
func (c *Client) exec(ctx context.Context, agent *corev1.Pod, limit time.Duration, args []string) ([]byte, error) {
	url := c.core.RESTClient().Post().Namespace(agent.Namespace).Resource("pods").Name(agent.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: chartContainer, Command: append([]string{"crilens"}, args...), Stdout: true, Stderr: true,
		}, scheme.ParameterCodec).URL()
	// As in kubectl, SPDY is for API servers and proxies that take no WebSocket, and for roles without the verb get.
	webSocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return nil, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return nil, err
	}
	executor, err := remotecommand.NewFallbackExecutor(webSocket, spdy, httpstream.IsUpgradeFailure)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var stdout, stderr bytes.Buffer
	switch err := executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr}); {
	case ctx.Err() != nil:
		return nil, fmt.Errorf("pod %s gave no answer in %s", agent.Name, limit)
	case err != nil && stderr.Len() > 0:
		return nil, fmt.Errorf("%w: %s", err, safetext.Message(strings.TrimSpace(stderr.String())))
	case err != nil:
		return nil, err
	}
	return stdout.Bytes(), nil
}

func asJSON(args []string) []string { return slices.Insert(slices.Clone(args), 1, "--output=json") }

package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	chartSelector  = "app.kubernetes.io/name=crilens"
	chartContainer = "crilens"
	// execLimit allows for a snapshot. An exec goes through the runtime, which may be what hangs.
	execLimit = 20 * time.Second
)

// askChart runs a crilens command in the chart's pod on a node, and decodes its answer. asked is false if there is no such pod.
func (c *Client) askChart(ctx context.Context, o assess.Objects, node string, answer any, args ...string) (asked bool, err error) {
	var agent *corev1.Pod
	_, err = c.EachPod(ctx, Scope{Namespace: c.ChartNamespace, Selector: chartSelector, Node: node}, func(pod *corev1.Pod) {
		if pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil {
			agent = pod
		}
	})
	if agent == nil || o.Unreachable(node) {
		return false, err
	}
	url := c.core.RESTClient().Post().Namespace(agent.Namespace).Resource("pods").Name(agent.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: chartContainer, Command: append([]string{"crilens"}, asJSON(args)...), Stdout: true, Stderr: true,
		}, scheme.ParameterCodec).URL()
	// As in kubectl, SPDY is for API servers and proxies that take no WebSocket, and for roles without the verb get.
	webSocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return true, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return true, err
	}
	executor, err := remotecommand.NewFallbackExecutor(webSocket, spdy, httpstream.IsUpgradeFailure)
	if err != nil {
		return true, err
	}
	ctx, cancel := context.WithTimeout(ctx, execLimit)
	defer cancel()
	var stdout, stderr bytes.Buffer
	switch err := executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr}); {
	case ctx.Err() != nil:
		return true, fmt.Errorf("pod %s gave no answer in %s", agent.Name, execLimit)
	case err != nil && stderr.Len() > 0:
		return true, fmt.Errorf("%w: %s", err, safetext.Message(strings.TrimSpace(stderr.String())))
	case err != nil:
		return true, err
	}
	return true, json.Unmarshal(stdout.Bytes(), answer)
}

func asJSON(args []string) []string { return slices.Insert(slices.Clone(args), 1, "--output=json") }

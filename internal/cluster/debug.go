package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

const (
	// debugLimit also ends the pod's process if the plugin is killed.
	debugLimit = 2 * time.Minute
	// writeLimit bounds the requests that Ctrl-C must not cut short.
	writeLimit = 20 * time.Second
)

// Debug describes the pod that takes a snapshot on a node.
type Debug struct {
	// Image is that of the chart's DaemonSet if it is empty. The pod then runs beside that, and otherwise in Namespace.
	Image, Namespace string
	// Log is told of the pod's creation and removal.
	Log io.Writer
}

// snapshot runs a crilens command in a pod of its own on a node, decodes its answer, and removes the pod whatever happens.
func (c *Client) snapshot(ctx context.Context, debug Debug, o assess.Objects, node string, answer any, args ...string) (err error) {
	if o.Unreachable(node) {
		return fmt.Errorf("node %s is unreachable, so no pod can start there; leave out --debug-node", node)
	}
	pod := debugPod(debug, node, asJSON(args))
	if debug.Image == "" {
		if err := c.takeChartImage(ctx, pod); err != nil {
			return err
		}
	}
	pods, name := c.core.Pods(pod.Namespace), pod.Namespace+"/"+pod.Name
	fmt.Fprintf(debug.Log, "Starting pod %s on node %s.\n", name, node)
	// A request that is cut short may still create the pod, after the one that is to remove it.
	creating, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeLimit)
	defer cancel()
	_, err = pods.Create(creating, pod, metav1.CreateOptions{})
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("%w\nThe pod needs a namespace that admits privileged pods; name one with --crilens-namespace", err)
	}
	defer func() {
		removing, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeLimit)
		defer cancel()
		// With a grace period, the pod would stay for as long as the node is stuck.
		if failed := pods.Delete(removing, pod.Name, *metav1.NewDeleteOptions(0)); failed != nil && !apierrors.IsNotFound(failed) {
			err = errors.Join(err, fmt.Errorf("pod %s is left, for you to delete: %w", name, failed))
			return
		}
		fmt.Fprintf(debug.Log, "Removed pod %s.\n", name)
	}()
	if err != nil {
		return err
	}
	ended, err := c.awaitEnd(ctx, o, pod)
	if err != nil {
		return err
	}
	log, err := pods.GetLogs(pod.Name, &corev1.PodLogOptions{}).DoRaw(ctx)
	if err != nil {
		return fmt.Errorf("reading the log of pod %s: %w", name, err)
	}
	// The log has any warnings too, each on a line of its own.
	start := bytes.Index(append([]byte("\n"), log...), []byte("\n{"))
	if ended.ExitCode != 0 || start < 0 {
		return fmt.Errorf("the snapshot failed with exit code %d: %s", ended.ExitCode, safetext.Message(strings.TrimSpace(o.Quote(ended.Message)+" "+string(log))))
	}
	return json.NewDecoder(bytes.NewReader(log[start:])).Decode(answer)
}

func (c *Client) takeChartImage(ctx context.Context, pod *corev1.Pod) error {
	const remedy = "name the crilens image with --image"
	sets, err := c.apps.DaemonSets(c.ChartNamespace).List(ctx, metav1.ListOptions{LabelSelector: chartSelector, Limit: 1})
	switch {
	case err != nil:
		return fmt.Errorf("%s, as the chart's could not be looked up: %w", remedy, err)
	case len(sets.Items) == 0:
		return fmt.Errorf("%s, as namespace %s has no chart to take it from", remedy, c.ChartNamespace)
	}
	chart := sets.Items[0].Spec.Template.Spec
	pod.Namespace, pod.Spec.Containers[0].Image, pod.Spec.ImagePullSecrets = c.ChartNamespace, chart.Containers[0].Image, chart.ImagePullSecrets
	return nil
}

// awaitEnd gives up at once on a pod that the kubelet has refused or cannot start.
func (c *Client) awaitEnd(ctx context.Context, o assess.Objects, pod *corev1.Pod) (ended *corev1.ContainerStateTerminated, err error) {
	err = wait.PollUntilContextTimeout(ctx, 500*time.Millisecond, debugLimit, true, func(ctx context.Context) (bool, error) {
		current, err := c.core.Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		state := evidence.StatusOf(current, chartContainer).State
		switch ended = state.Terminated; {
		case current.Status.Reason != "":
			return false, fmt.Errorf("the kubelet has refused or ended the pod: %s", o.Quote(current.Status.Message))
		case state.Waiting != nil && state.Waiting.Reason != "ContainerCreating":
			return false, fmt.Errorf("the pod cannot start: %s: %s", safetext.Name(state.Waiting.Reason), o.Quote(state.Waiting.Message))
		}
		return ended != nil, nil
	})
	if ctx.Err() == nil && wait.Interrupted(err) {
		err = fmt.Errorf("the pod has not run in %s, perhaps for the same cause; copy crilens to node %s and run it there",
			safetext.Duration(debugLimit), pod.Spec.NodeName)
	}
	return ended, err
}

// debugPod has the rights of the chart's pod in observe mode. It needs no CNI plugin and no volume, as either may hang.
func debugPod(debug Debug, node string, args []string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: debug.Namespace, Name: "crilens-debug-" + rand.String(5), Labels: map[string]string{"app.kubernetes.io/name": "crilens-debug"},
		},
		Spec: corev1.PodSpec{
			NodeName: node, HostPID: true, HostNetwork: true, DNSPolicy: corev1.DNSDefault,
			Tolerations:   []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			RestartPolicy: corev1.RestartPolicyNever, ActiveDeadlineSeconds: new(int64(debugLimit / time.Second)), TerminationGracePeriodSeconds: new(int64(1)),
			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
			Containers: []corev1.Container{{
				Name: chartContainer, Image: debug.Image, Args: args,
				Env: []corev1.EnvVar{{Name: "CRILENS_JOIN_HOST", Value: "true"}},
				SecurityContext: &corev1.SecurityContext{
					RunAsUser: new(int64(0)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
					Capabilities: &corev1.Capabilities{
						Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"DAC_OVERRIDE", "SYS_CHROOT", "SYS_PTRACE", "SYS_ADMIN", "SYSLOG"},
					},
					SeccompProfile:  &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
					AppArmorProfile: &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeUnconfined},
					SELinuxOptions:  &corev1.SELinuxOptions{Type: "spc_t"},
				},
			}},
		},
	}
}

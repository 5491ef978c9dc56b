package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

// mode is how crilens runs on a node.
type mode string

const (
	proxyMode   mode = "proxy"
	observeMode mode = "observe"
	noCrilens   mode = "direct"
)

var modes = []mode{proxyMode, observeMode}

const (
	startLimit = 10 * time.Minute
	// Of the ordinary node's pods, 2 are in a crash loop, and 3 in 11 have an exec probe.
	crashing, probed, among = 2, 3, 11
)

// node is a real node, with everything in crilens switched on.
type node struct {
	*lab.Node
	t    lab.T
	mode mode
	// spanBytes counts what the collector has received.
	spanBytes *atomic.Int64
	// pods are those of the latest fill, the crashing ones last.
	pods []*corev1.Pod
}

func bootNode(t lab.T, m mode, pods int, configText string) *node {
	options := lab.Options{
		WithoutCrilens: m == noCrilens, Config: configText, Kubelet: fmt.Sprint("maxPods: ", pods+stuckPods+timedPods),
		Env: []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + collector},
	}
	if m == observeMode {
		options.Mode = config.Observe
	}
	n := lab.Start(t, options)
	return &node{Node: n, t: t, mode: m, spanBytes: serveCollector(t, n.Machine)}
}

// measureNode takes all the wanted rows of one mode on the same node.
func measureNode(t lab.T, s settings, m mode) (targets []target) {
	n := bootNode(t, m, s.pods, "")
	if s.wants(start) {
		targets = append(targets, n.measureStarts(s))
	} else {
		n.fill(s.pods)
	}
	if s.wants(ordinary, stuck, tenfold) {
		time.Sleep(settling)
	}
	if s.wants(ordinary) {
		targets = append(targets, n.measureOrdinary(s.ordinary)...)
	}
	if !s.wants(stuck, tenfold) {
		return targets
	}
	lasting := n.addStuck()
	if s.wants(stuck) {
		targets = append(targets, n.measureStuck(s.stuck)...)
	}
	if s.wants(tenfold) {
		targets = append(targets, n.measureTenfold())
	}
	for pod, cause := range lasting {
		n.WaitCause(pod, cause)
	}
	return targets
}

// own returns the relay and the observer. In observe mode there is no relay.
func (n *node) own() (relay, observer processes) {
	if n.mode == observeMode {
		return n.processesOf(), n.processesOf(lab.Crilens)
	}
	return n.processesOf(lab.Crilens), n.processesOf(lab.Observer)
}

func (n *node) processesOf(components ...lab.Component) processes {
	p := processes{m: n.Machine}
	for _, c := range components {
		p.pids = append(p.pids, n.PID(c))
	}
	return p
}

// fill creates the ordinary node's pods at once, and returns how long it takes until all that can be are Ready.
func (n *node) fill(count int) time.Duration {
	healthy := max(count-crashing, 1)
	n.pods = nil
	for i := range count {
		switch {
		case i >= healthy:
			n.pods = append(n.pods, n.Pod(fmt.Sprint("crashing-", i), lab.Script("exit 1")))
		case i%among < probed:
			n.pods = append(n.pods, n.Pod(fmt.Sprint("probed-", i), execProbe, lab.Label("healthy", "true")))
		default:
			n.pods = append(n.pods, n.Pod(fmt.Sprint("web-", i), lab.Label("healthy", "true")))
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), startLimit)
	defer cancel()
	began, errs := time.Now(), make([]error, count)
	var creating sync.WaitGroup
	for i, pod := range n.pods {
		creating.Go(func() {
			n.pods[i], errs[i] = n.Client.CoreV1().Pods(n.Namespace).Create(ctx, pod, metav1.CreateOptions{})
		})
	}
	creating.Wait()
	check(n.t, errors.Join(errs...), "creating the pods")
	check(n.t, n.awaitReady(ctx, healthy), "starting the pods")
	took := time.Since(began).Round(10 * time.Millisecond)
	n.t.Logf("%s: %d pods were Ready after %s", n.mode, healthy, took)
	return took
}

// execProbe has the default period of 10 s. Its timeout is long enough for a node that is starting all its pods.
func execProbe(pod *corev1.Pod) {
	lab.ReadinessProbe("true")(pod)
	pod.Spec.Containers[0].ReadinessProbe.PeriodSeconds = 10
}

// awaitReady watches again whenever a watch ends, as a server that is short of CPU drops them.
func (n *node) awaitReady(ctx context.Context, count int) error {
	for ready := map[string]bool{}; len(ready) < count; {
		changes, err := n.Client.CoreV1().Pods(n.Namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: "0", LabelSelector: "healthy"})
		if err != nil {
			return fmt.Errorf("with %d of %d Ready: %w", len(ready), count, err)
		}
		for change := range changes.ResultChan() {
			if pod, ok := change.Object.(*corev1.Pod); ok && slices.ContainsFunc(pod.Status.Conditions, isReady) {
				if ready[pod.Name] = true; len(ready) == count {
					break
				}
			}
		}
		changes.Stop()
	}
	return nil
}

func isReady(c corev1.PodCondition) bool {
	return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
}

// empty deletes the pods, and waits until the runtime has removed them too.
func (n *node) empty() {
	ctx := context.Background()
	check(n.t, n.Client.CoreV1().Pods(n.Namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}), "deleting the pods")
	for _, pod := range n.pods {
		n.WaitGone(pod)
	}
	n.Within(startLimit, "the runtime has no sandbox", func() error {
		left, err := n.CRI.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
		if err == nil && len(left.Items) > 0 {
			return fmt.Errorf("it has %d", len(left.Items))
		}
		return err
	})
}

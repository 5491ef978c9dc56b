package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	startLimit = 10 * time.Minute
	// settling is the time from the last pod's start until the node counts as at rest.
	settling    = 30 * time.Second
	scrapeEvery = 15 * time.Second
)

// measureStarts boots a fresh node for each run. The order is direct, crilens, crilens, direct, which cancels a drift.
func measureStarts(t lab.T, s settings) []target {
	times := map[way][]time.Duration{}
	for run := range 2 * s.pairs {
		w := []way{direct, crilens, crilens, direct}[run%4]
		within(t, func(t lab.T) {
			_, took := fillNode(t, w, s.pods)
			times[w] = append(times[w], took)
		})
	}
	rows := [][]string{{fmt.Sprintf("%d pods at once", s.pods), "median", "runs"}}
	for _, w := range []way{direct, crilens} {
		rows = append(rows, []string{string(w), median(times[w]).String(), fmt.Sprint(times[w])})
	}
	printTable(rows)
	own := median(times[crilens])
	return []target{{
		measure: fmt.Sprintf("%d pods at once: until all are Ready", s.pods), against: "direct",
		ratio: ratio(own, median(times[direct])), limit: 1.03, withinSpread: own <= slices.Max(times[direct]),
	}}
}

// fillNode boots a node, and times how long its pods take from their creation until all are Ready.
func fillNode(t lab.T, w way, count int) (*lab.Node, time.Duration) {
	n := lab.Start(t, lab.Options{WithoutCrilens: w == direct, Jaeger: true})
	ctx, cancel := context.WithTimeout(context.Background(), startLimit)
	defer cancel()
	pods := n.Client.CoreV1().Pods(n.Namespace)

	began := time.Now()
	var creating sync.WaitGroup
	created, errs := make([]*corev1.Pod, count), make([]error, count)
	for i := range count {
		creating.Go(func() { created[i], errs[i] = pods.Create(ctx, n.Pod(fmt.Sprint("web-", i)), metav1.CreateOptions{}) })
	}
	creating.Wait()
	check(t, errors.Join(errs...), "creating the pods")
	check(t, awaitReady(ctx, pods, count), "starting the pods")
	took := time.Since(began).Round(10 * time.Millisecond)
	t.Logf("%s: %d pods were Ready after %s", w, count, took)

	if w == crilens {
		spent := func(c lab.Component) time.Duration {
			return processes{n.Machine, []int{n.PID(c)}}.cpu(t).Round(10 * time.Millisecond)
		}
		t.Logf("CPU time so far: relay %s, observer %s", spent(lab.Crilens), spent(lab.Observer))
		// It has done its work, and is not cheap for being broken.
		n.WaitMetric(float64(count), "crilens_step_duration_seconds", "step=StartContainer", "outcome=ok")
		n.WaitSpans(created[0], "RunPodSandbox", "StartContainer")
	}
	return n, took
}

// awaitReady watches again whenever a watch ends, as a server that is short of CPU drops them.
func awaitReady(ctx context.Context, pods typedv1.PodInterface, count int) error {
	for ready := map[string]bool{}; len(ready) < count; {
		changes, err := pods.Watch(ctx, metav1.ListOptions{ResourceVersion: "0"})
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

// measureRest scrapes crilens as Prometheus would, and samples the memory after each scrape.
func measureRest(t lab.T, s settings) []target {
	n, _ := fillNode(t, crilens, s.pods)
	time.Sleep(settling)
	type usage struct {
		processes
		ran       time.Duration
		kibibytes int
	}
	components := []lab.Component{lab.Kubelet, lab.Crilens, lab.Observer}
	names := map[lab.Component]string{lab.Kubelet: "kubelet", lab.Crilens: "relay", lab.Observer: "observer"}
	used := map[lab.Component]*usage{}
	for _, c := range components {
		p := processes{n.Machine, []int{n.PID(c)}}
		used[c] = &usage{processes: p, ran: -p.cpu(t)}
	}
	began, samples := time.Now(), 0
	for ; time.Since(began) < s.rest; samples++ {
		time.Sleep(min(scrapeEvery, s.rest))
		n.Metrics()
		for _, u := range used {
			u.kibibytes += u.pss(t)
		}
	}

	measure := fmt.Sprintf("at rest with %d pods", s.pods)
	rows := [][]string{{measure, "CPU", "PSS"}}
	for _, c := range components {
		u := used[c]
		u.ran += u.cpu(t)
		rows = append(rows, []string{
			names[c], fmt.Sprintf("%.2f%% of a core", 100*ratio(u.ran, time.Since(began))), fmt.Sprintf("%.1f MiB", ratio(u.kibibytes, samples<<10)),
		})
	}
	printTable(rows)
	kubelet, relay, observer := used[lab.Kubelet], used[lab.Crilens], used[lab.Observer]
	return []target{
		{measure: measure + ": CPU", against: "the kubelet", ratio: ratio(relay.ran+observer.ran, kubelet.ran), limit: 0.15},
		{measure: measure + ": memory", against: "the kubelet", ratio: ratio(relay.kibibytes+observer.kibibytes, kubelet.kibibytes), limit: 0.5},
	}
}

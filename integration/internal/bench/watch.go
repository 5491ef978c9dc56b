package bench

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

const (
	// settling is the time from the last pod's start until the node counts as ordinary.
	settling = time.Minute
	// window is one sample. Probes, the kubelet's housekeeping and an idle observer all repeat within it.
	window      = 20 * time.Second
	scrapeEvery = 15 * time.Second
	stuckPods   = 20
)

// usage has a sample for each window: the CPU time in it, and the PSS in KiB at its end.
type usage struct {
	cpu []time.Duration
	pss []int
}

func (n *node) measureOrdinary(period time.Duration) []target {
	name := fmt.Sprintf("ordinary node, %s mode", n.mode)
	own, kubelet := n.watch(name, period)
	if last := n.pods[len(n.pods)-1]; len(n.pods) > 1 {
		n.WaitCause(last, "crash-loop")
	}
	cpuLimit, memoryLimit := 0.15, 0.45
	if n.mode == observeMode {
		cpuLimit, memoryLimit = 0.05, 0.30
	}
	return []target{
		{name + ": CPU", "the kubelet", cpuLimit, compare(own.cpu, kubelet.cpu)},
		{name + ": memory", "the kubelet", memoryLimit, compare(own.pss, kubelet.pss)},
	}
}

// addStuck adds pods that are stuck in three ways: in a CNI plugin, in a hook, and in or behind a stalled pull. It
// returns those whose cause stays the same.
func (n *node) addStuck() (lasting map[*corev1.Pod]string) {
	lasting = map[*corev1.Pod]string{}
	for i := range stuckPods {
		switch name := fmt.Sprint("stuck-", i); i % 3 {
		case 0:
			pod := n.Pod(name)
			n.HangCNI(pod, lab.CNIHang{})
			lasting[n.Create(pod)] = "cni-hung"
		case 1:
			lasting[n.Create(n.Pod(name, lab.PostStart(lab.Exec("sleep", "2147483647"))))] = "hook-hung"
		default: // containerd ends a stalled pull after five minutes, and the next in the kubelet's queue takes its place
			n.Create(n.Pod(name, lab.Image(n.StalledImage(name).Ref)))
		}
	}
	return lasting
}

func (n *node) measureStuck(period time.Duration) []target {
	name := fmt.Sprintf("%d more pods stuck, %s mode", stuckPods, n.mode)
	own, kubelet := n.watch(name, period)
	quarter := len(own.pss) / 4
	return []target{
		{name + ": CPU", "the kubelet", 0.25, compare(own.cpu, kubelet.cpu)},
		{name + ": memory in the last quarter", "the second quarter", 1.05, compare(own.pss[len(own.pss)-quarter:], own.pss[quarter:2*quarter])},
	}
}

// watch measures both of crilens's processes and the kubelet, while it scrapes crilens as Prometheus would.
func (n *node) watch(name string, period time.Duration) (own, kubelet usage) {
	relay, observer := n.own()
	watched := []processes{relay, observer, n.processesOf(lab.Kubelet)}
	used, ran := make([]usage, len(watched)), make([]time.Duration, len(watched))
	for i, p := range watched {
		ran[i] = p.cpu(n.t)
	}
	for scrapes, windows := time.Tick(scrapeEvery), time.Tick(window); len(own.cpu) < int(period/window); {
		select {
		case <-scrapes:
			n.Metrics()
		case <-windows:
			for i, p := range watched {
				now := p.cpu(n.t)
				used[i], ran[i] = usage{append(used[i].cpu, now-ran[i]), append(used[i].pss, p.pss(n.t))}, now
			}
			last := len(own.cpu)
			own = usage{append(own.cpu, used[0].cpu[last]+used[1].cpu[last]), append(own.pss, used[0].pss[last]+used[1].pss[last])}
		}
	}
	rows := [][]string{{name, "CPU, of one core", "PSS"}}
	for i, process := range []string{"relay", "observer", "kubelet"} {
		rows = append(rows, []string{process, fmt.Sprintf("%.2f%%", 100*ratio(mean(used[i].cpu), window)), fmt.Sprintf("%.1f MiB", ratio(mean(used[i].pss), 1<<10))})
	}
	printTable(rows)
	return own, used[2]
}

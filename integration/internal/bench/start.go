package bench

import (
	"errors"
	"fmt"
	"time"

	"github.com/crilens/crilens/integration/internal/lab"
)

// measureStarts starts the pods several times, and leaves them running.
func (n *node) measureStarts(s settings) target {
	name := fmt.Sprintf("%d pods at once, %s mode", s.pods, n.mode)
	relay, observer := n.own()
	meters := []func(lab.T) time.Duration{
		relay.cpu, observer.cpu, func(t lab.T) time.Duration { return machineCPU(t, n.Machine) },
		n.processesOf(lab.Etcd, lab.APIServer).cpu,
	}
	rows := [][]string{{name, "relay", "observer", "whole node", "of which etcd and the API server"}}
	var own, whole []time.Duration
	for run := range s.starts {
		if run > 0 {
			n.empty()
		}
		ran := make([]time.Duration, len(meters))
		for i, cpu := range meters {
			ran[i] = -cpu(n.t)
		}
		row := []string{n.fill(s.pods).String()}
		for i, cpu := range meters {
			ran[i] += cpu(n.t)
			row = append(row, ran[i].Round(time.Millisecond).String())
		}
		own, whole, rows = append(own, ran[0]+ran[1]), append(whole, ran[2]), append(rows, row)
		n.checkStartSeen()
	}
	printTable(rows)
	return target{name + ": CPU", "the whole node", 0.02, compare(own, whole)}
}

// checkStartSeen makes sure that crilens has done its work, and is not cheap for being broken.
func (n *node) checkStartSeen() {
	if n.mode == proxyMode {
		n.WaitMetric(float64(len(n.pods)), "crilens_step_duration_seconds", "step=StartContainer", "outcome=ok")
	} else {
		n.WaitMetric(1, "crilens_step_duration_seconds", "outcome=ok")
	}
	n.Eventually("spans reach the collector", func() error {
		if n.spanBytes.Swap(0) == 0 {
			return errors.New("none has since the last start")
		}
		return nil
	})
}

// measureHang has one pod hang in CNI as the others start, and returns how long after its budget it gets its cause.
func measureHang(t lab.T, s settings, m mode) target {
	const budget, limit = 10 * time.Second, 10 * time.Second
	n := bootNode(t, m, s.pods, "budgets: {RunPodSandbox: "+budget.String()+"}")
	hung := n.Pod("hung")
	n.HangCNI(hung, lab.CNIHang{Lock: true})
	began := time.Now()
	hung = n.Create(hung)
	n.fill(s.pods)
	late := n.WaitPodEvent(hung, "StepOverBudget", "cni-hung").CreationTimestamp.Add(time.Second).Sub(began.Add(budget))
	name := fmt.Sprintf("one pod hangs amid %d, %s mode: time from its budget to its cause", s.pods, m)
	return target{name, limit.String(), 1, compare([]time.Duration{late}, []time.Duration{limit})}
}

// measureReady boots a fresh node for each start. The order is direct, proxy, proxy, direct, which cancels a drift.
func measureReady(t lab.T, s settings) target {
	times := map[mode][]time.Duration{}
	for run := range 2 * s.pairs {
		m := []mode{noCrilens, proxyMode, proxyMode, noCrilens}[run%4]
		within(t, func(t lab.T) {
			n := bootNode(t, m, s.pods, "")
			if times[m] = append(times[m], n.fill(s.pods)); m == proxyMode {
				n.checkStartSeen()
			}
		})
	}
	name := fmt.Sprintf("%d pods at once, proxy mode: time until Ready", s.pods)
	return target{name, "direct", 1.03, compare(times[proxyMode], times[noCrilens])}
}

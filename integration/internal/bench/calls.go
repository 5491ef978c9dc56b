package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/integration/internal/lab"
)

// load is a kind of call. A side makes perTurn of them in a row.
type load struct {
	name                string
	containers, perTurn int
}

var loads = []load{{"empty call", 0, 50}, {"list of 330", 330, 5}, {"list of 3,300", 3300, 2}}

// cost is a side's median latency, and its mean CPU time for a call.
type cost struct{ latency, cpu time.Duration }

func measureCalls(t lab.T, s settings) (targets []target) {
	sides := startSides(t)
	for _, l := range loads {
		l.measure(t, sides, 3) // to warm up
		costs := l.measure(t, sides, s.rounds)

		rows := [][]string{{l.name, "median", "against direct", "CPU per call"}}
		for _, w := range ways {
			c := costs[w]
			rows = append(rows, []string{string(w), millis(c.latency), fmt.Sprintf("%.2fx", ratio(c.latency, costs[direct].latency)), millis(c.cpu)})
		}
		printTable(rows)

		own := costs[crilens]
		if l.containers == 0 {
			targets = append(targets, target{measure: l.name + ": latency", against: "grpc-proxy", ratio: ratio(own.latency, costs[grpcProxy].latency), limit: 0.95})
			continue
		}
		targets = append(targets,
			target{measure: l.name + ": latency", against: "direct", ratio: ratio(own.latency, costs[direct].latency), limit: 1.10},
			target{measure: l.name + ": CPU", against: "the decoding proxy", ratio: ratio(own.cpu, costs[decoding].cpu), limit: 0.20})
	}
	return targets
}

// measure gives the sides their turns in a new order each round, so that none always runs in the wake of the same one.
// A side's CPU time includes what it spends between its turns.
func (l load) measure(t lab.T, sides map[way]side, rounds int) map[way]cost {
	before, latencies := map[way]time.Duration{}, map[way][]time.Duration{}
	for w, s := range sides {
		before[w] = s.cpu(t)
	}
	for range rounds {
		for _, i := range rand.Perm(len(ways)) {
			w := ways[i]
			for range l.perTurn {
				began := time.Now()
				err := l.call(sides[w])
				latencies[w] = append(latencies[w], time.Since(began))
				check(t, err, l.name+" by way of "+string(w))
			}
		}
	}
	costs := map[way]cost{}
	for w, s := range sides {
		costs[w] = cost{median(latencies[w]), (s.cpu(t) - before[w]) / time.Duration(len(latencies[w]))}
	}
	return costs
}

func (l load) call(s side) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute) // the kubelet's deadline
	defer cancel()
	if l.containers == 0 {
		_, err := s.Version(ctx, &cri.VersionRequest{})
		return err
	}
	list, err := s.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{Id: strconv.Itoa(l.containers)}})
	if err == nil && len(list.Containers) != l.containers {
		return fmt.Errorf("the list has %d containers", len(list.Containers))
	}
	return err
}

func millis(d time.Duration) string { return fmt.Sprintf("%.3f ms", d.Seconds()*1000) }

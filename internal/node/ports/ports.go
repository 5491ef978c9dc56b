// Package ports reads the kernel's tables of sockets for the ports that the kubelet's failing probes go to. It connects
// to nothing.
package ports

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/pod/evidence"
)

// remember is for how long an unanswered connection counts. By default the kubelet waits for one second in ten.
const remember = 30 * time.Second

// Collector is not safe for concurrent use.
type Collector struct{ synSent map[netip.AddrPort]time.Time }

// New returns a Collector for the node that it runs on.
func New() *Collector { return &Collector{synSent: map[netip.AddrPort]time.Time{}} }

// Gather fills in Node.Sockets for the pods in Unready.
func (p *Collector) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	maps.DeleteFunc(p.synSent, func(_ netip.AddrPort, at time.Time) bool { return time.Since(at) > remember })
	targets := targetsOf(in)
	if len(targets) == 0 {
		return nil, nil
	}
	kubelet, _ := view.TCP(in.Node.Kubelet.PID) // it may not be running
	found := map[string]evidence.Sockets{}
	for _, pid := range view.PIDs() {
		if ctx.Err() != nil || len(targets) == 0 {
			break
		}
		for _, id := range view.Cgroups(pid).ContainerIDs() {
			t, wanted := targets[id]
			if !wanted {
				continue
			}
			// The first process is the container's own, as opposed to one that it has put in another namespace.
			delete(targets, id)
			if slices.Contains(kubelet.SynSent, t.address) {
				p.synSent[t.address] = time.Now()
			}
			if tcp, err := view.TCP(pid); err == nil {
				found[t.container] = p.sockets(view, pid, tcp, t.address)
			}
		}
	}
	return func(to *evidence.Inspection) { to.Node.Sockets = found }, nil
}

func (p *Collector) sockets(view *proc.View, pid int, tcp proc.TCP, target netip.AddrPort) evidence.Sockets {
	s := evidence.Sockets{
		PID: pid, Listening: slices.SortedFunc(maps.Keys(tcp.Listeners), netip.AddrPort.Compare),
		Untouched: view.NeverDialled(pid), SynSent: p.synSent[target],
	}
	for address, waiting := range tcp.Listeners {
		if address.Port() == target.Port() {
			s.Backlog += waiting
		}
	}
	return s
}

type target struct {
	container string // its ID in the API
	address   netip.AddrPort
}

// targetsOf goes by the runtime's IDs. Under another handler than the default, such as gVisor or Kata, a pod's sockets
// may not be the node's kernel's.
func targetsOf(in evidence.Inspection) map[string]target {
	targets := map[string]target{}
	for _, pod := range in.Unready {
		if pod.Spec.RuntimeClassName != nil {
			continue
		}
		for _, c := range evidence.UnreadyContainers(pod) {
			if _, id, ok := strings.Cut(c.Status.ContainerID, "://"); ok && c.Target.IsValid() {
				targets[id] = target{c.Status.ContainerID, c.Target}
			}
		}
	}
	return targets
}

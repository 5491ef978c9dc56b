package host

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

// synSentFor is for how long an unanswered connection counts. By default the kubelet waits for one second in ten.
const synSentFor = 30 * time.Second

// Ports reads the kernel's tables of sockets for the ports that the kubelet's failing probes go to. It connects to nothing.
type Ports struct{ synSent map[netip.AddrPort]time.Time }

// NewPorts returns a collector of ports.
func NewPorts() *Ports { return &Ports{synSent: map[netip.AddrPort]time.Time{}} }

// Gather fills in Node.Sockets for the pods in Unready.
func (co *Ports) Gather(ctx context.Context, view *proc.View, in evidence.Inspection) (add func(*evidence.Inspection), err error) {
	maps.DeleteFunc(co.synSent, func(_ netip.AddrPort, at time.Time) bool { return time.Since(at) > synSentFor })
	targets := targetsOf(in)
	if len(targets) == 0 {
		return nil, nil
	}
	kubelet := view.IPSockets(in.Node.Kubelet.PID)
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
			if slices.ContainsFunc(kubelet, func(s proc.IPSocket) bool { return s.Unanswered && s.Remote == t.Target }) {
				co.synSent[t.Target] = time.Now()
			}
			if traffic, ok := view.Traffic(pid); ok {
				found[t.Status.ContainerID] = co.sockets(view, pid, traffic, t.Target)
			}
		}
	}
	return func(to *evidence.Inspection) { to.Node.Sockets = found }, nil
}

func (co *Ports) sockets(view *proc.View, pid int, traffic proc.Traffic, target netip.AddrPort) evidence.Sockets {
	s := evidence.Sockets{PID: pid, Untouched: traffic.Incoming == 0, SynSent: co.synSent[target]}
	for _, socket := range view.IPSockets(pid) {
		if socket.Listens {
			if s.Listening = append(s.Listening, socket.Local); socket.Local.Port() == target.Port() {
				s.Backlog += socket.Backlog
			}
		}
	}
	slices.SortFunc(s.Listening, netip.AddrPort.Compare)
	s.Listening = slices.Compact(s.Listening)
	return s
}

// targetsOf goes by the runtime's IDs. Under another handler than the default, such as gVisor or Kata, a pod's sockets
// may not be the node's kernel's.
func targetsOf(in evidence.Inspection) map[string]evidence.ProbedContainer {
	targets := map[string]evidence.ProbedContainer{}
	for _, pod := range in.Unready {
		if pod.Spec.RuntimeClassName != nil {
			continue
		}
		var restarted []evidence.ProbedContainer
		for _, spec := range evidence.Containers(pod) {
			if spec.LivenessProbe != nil && evidence.StatusOf(pod, spec.Name).RestartCount > 0 {
				restarted = append(restarted, evidence.Probed(pod, spec, spec.LivenessProbe))
			}
		}
		for _, c := range append(restarted, evidence.UnreadyContainers(pod)...) {
			if _, id, ok := strings.Cut(c.Status.ContainerID, "://"); ok && c.Target.IsValid() {
				targets[id] = c
			}
		}
	}
	return targets
}

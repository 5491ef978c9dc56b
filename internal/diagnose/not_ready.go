package diagnose

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/safetext"
)

func proveNotReady(s evidence.Snapshot) (Cause, bool) {
	if s.Step != "" || s.API == nil || s.Deleting || s.Node.APIStale || evidence.Condition(s.API, corev1.PodReady).Status != corev1.ConditionFalse {
		return Cause{}, false
	}
	var causes []Cause
	for _, c := range evidence.UnreadyContainers(s.API) {
		causes = append(causes, probeNotPassed(s, c))
	}
	if len(causes) == 0 {
		return gateNotPassed(s)
	}
	first := max(slices.IndexFunc(causes, func(c Cause) bool { return !c.Is(Benign) }), 0)
	cause := causes[first]
	for _, other := range slices.Delete(causes, first, first+1) {
		cause.Evidence = append(cause.Evidence, Fact{Text: other.Summary})
	}
	return cause, true
}

func probeNotPassed(s evidence.Snapshot, c evidence.ProbedContainer) Cause {
	p, started := c.Probe, c.Status.State.Running.StartedAt.Time
	// The API has this time only for all containers together.
	since := evidence.Condition(s.API, corev1.ContainersReady).LastTransitionTime.Time
	kind, tries := "readiness", p.SuccessThreshold
	if c.Starting {
		kind, tries = "startup", p.FailureThreshold
	}
	// A float cannot overflow, whatever the spec says.
	allowed := time.Duration(min(float64(p.InitialDelaySeconds)+float64(tries)*float64(p.PeriodSeconds)+float64(p.TimeoutSeconds), 1<<31)) * time.Second
	cause := Cause{
		Summary:  fmt.Sprintf("container %s is not passing its %s probe (%s)", c.Spec.Name, kind, probeTitle(c)),
		Advice:   "read the probe's result in the pod's Unhealthy events",
		Command:  podEvents(s),
		WaitsFor: "a " + kind + " probe", Container: c.Spec.Name, Since: slices.MaxFunc([]time.Time{since, started}, time.Time.Compare),
	}
	if ran := s.Node.Now.Sub(started); ran < allowed {
		cause.Traits = Benign
		cause.Summary = fmt.Sprintf("container %s has run for %s of the %s that its %s probe allows",
			c.Spec.Name, safetext.Duration(max(ran, 0)), safetext.Duration(allowed), kind)
		// A program may open its ports one by one, so this is no fault yet.
		listening := s.Node.Sockets[c.Status.ContainerID].Listening
		if c.Port != 0 && len(listening) > 0 && !slices.ContainsFunc(listening, func(a netip.AddrPort) bool { return a.Port() == c.Port }) {
			cause.Summary += fmt.Sprintf("; so far the pod listens on port %d, and not on the probe's port %d", listening[0].Port(), c.Port)
		}
		return cause
	}
	cause.Evidence = append(cause.Evidence, Fact{Text: fmt.Sprintf("the kubelet has container %s as running and not ready; it probes every %s and waits %s",
		c.Spec.Name, safetext.Duration(seconds(p.PeriodSeconds)), safetext.Duration(seconds(p.TimeoutSeconds)))})
	return withResult(s, cause, c, kind)
}

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

// withResult adds why a probe fails, from the kernel's sockets or else from the kubelet's event.
func withResult(s evidence.Snapshot, cause Cause, c evidence.ProbedContainer, kind string) Cause {
	if sockets, seen := s.Node.Sockets[c.Status.ContainerID]; seen {
		return withSockets(s, cause, c, kind+"Probe", sockets)
	}
	for _, e := range slices.Backward(s.Events) {
		if e.Reason != "Unhealthy" || e.Container != c.Spec.Name || !strings.HasPrefix(strings.ToLower(e.Error), kind) {
			continue
		}
		if cause.Quotes = append(cause.Quotes, e.Quote); e.Fails {
			cause.Summary += ": " + e.Text
		}
		cause.Advice, cause.Command = "mend what the probe reports, or correct the probe; to see it", showSpec(s, c.Spec.Name, kind+"Probe")
		break
	}
	if ports := c.Spec.Ports; c.Port != 0 && len(ports) > 0 && !slices.ContainsFunc(ports, func(p corev1.ContainerPort) bool { return p.ContainerPort == int32(c.Port) }) {
		cause.Summary += fmt.Sprintf("; the container declares port %d", ports[0].ContainerPort)
	}
	return cause
}

func probeTitle(c evidence.ProbedContainer) string {
	kind := "TCP"
	switch p := c.Probe; {
	case p.Exec != nil:
		return strings.TrimSpace("exec " + safetext.Executable(p.Exec.Command))
	case p.HTTPGet != nil:
		kind = "HTTP"
	case p.GRPC != nil:
		kind = "gRPC"
	}
	if c.Port == 0 {
		return kind + ", on a named port that the container does not declare"
	}
	return fmt.Sprintf("%s, port %d", kind, c.Port)
}

// withSockets adds what the kernel shows of the probe's port.
func withSockets(s evidence.Snapshot, cause Cause, c evidence.ProbedContainer, field string, seen evidence.Sockets) Cause {
	const fewListeners = 8
	onPort := slices.DeleteFunc(slices.Clone(seen.Listening), func(a netip.AddrPort) bool { return a.Port() != c.Port })
	reachable := slices.ContainsFunc(onPort, func(a netip.AddrPort) bool {
		return a.Addr() == c.Target.Addr() || a.Addr().IsUnspecified() && (a.Addr().Is6() || c.Target.Addr().Is4())
	})
	var listeners []string
	for _, address := range slices.Concat(onPort, filter(seen.Listening, func(a netip.AddrPort) bool { return a.Port() != c.Port })) {
		listeners = append(listeners, address.String())
	}
	facts := []Fact{{Text: fmt.Sprintf("the probe goes to %s, and the pod listens on %s", c.Target, cmp.Or(safetext.Some(listeners, fewListeners), "no TCP port")), PID: seen.PID}}
	if !seen.SynSent.IsZero() {
		facts = append(facts, Fact{Text: fmt.Sprintf("a connection from the node to %s was in SYN_SENT %s ago", c.Target, safetext.Duration(s.Node.Now.Sub(seen.SynSent)))})
	}
	if seen.Untouched {
		facts = append(facts, Fact{Text: "the pod's network namespace has never accepted or refused a TCP connection"})
	}
	cause.Evidence = append(facts, cause.Evidence...)

	logs := kubectl(s, "logs", s.Pod.Name, "-c", c.Spec.Name)
	switch {
	case len(onPort) == 0:
		if cause.Summary += ": nothing listens on that port"; len(seen.Listening) > 0 {
			cause.Summary += fmt.Sprintf(", but port %d is open", seen.Listening[0].Port())
		}
		cause.Advice, cause.Command = "correct the probe's port, or see why the program does not listen", logs
	case !reachable:
		beyond := slices.ContainsFunc(onPort, func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() })
		cause.Summary += ": it listens only on " + cmp.Or(when(beyond, "another address than the probe's"), "localhost")
		cause.Advice, cause.Command = "have the program listen on all addresses, as the kubelet probes from outside the pod", showSpec(s, c.Spec.Name, field)
	case seen.Backlog > 1: // one may be a connection of this moment
		cause.Summary += fmt.Sprintf(": it listens, but leaves %d connections unaccepted", seen.Backlog)
		cause.Advice, cause.Command = "see what keeps the program busy", logs
	case !seen.SynSent.IsZero(), seen.Untouched && !c.Starting:
		cause.Summary += ": it listens, but the kubelet's connections do not get through"
		cause.Advice = "ask the node's operator to check the firewall and the route between the node and its pods"
		cause.OperatorAdvice = "check the route to the pod, and look for a firewall rule or network policy that drops the node's traffic to it"
		cause.Command = command("ip", "route", "get", c.Target.Addr().String()) + "; (nft list ruleset; iptables-save) 2>/dev/null | grep -iE 'drop|reject'"
	}
	return cause
}

func gateNotPassed(s evidence.Snapshot) (Cause, bool) {
	containers := evidence.Condition(s.API, corev1.ContainersReady)
	if containers.Status != corev1.ConditionTrue {
		return Cause{}, false
	}
	cause := Cause{
		Advice:   "see why the controller that owns the gate, such as a load balancer's, has not set its condition to True",
		Command:  kubectl(s, "get", "pod", s.Pod.Name, "-o", "jsonpath={.status.conditions}"),
		WaitsFor: "a readiness gate",
	}
	for _, gate := range s.API.Spec.ReadinessGates {
		condition := evidence.Condition(s.API, gate.ConditionType)
		if condition.Status == corev1.ConditionTrue {
			continue
		}
		text := fmt.Sprintf("readiness gate %s is %s", gate.ConditionType, cmp.Or(condition.Status, "not set"))
		if cause.Evidence = append(cause.Evidence, Fact{Text: text}); cause.Summary == "" {
			cause.Summary = "all containers are ready, but " + text
			cause.Since = slices.MaxFunc([]time.Time{containers.LastTransitionTime.Time, evidence.Condition(s.API, corev1.PodReady).LastTransitionTime.Time}, time.Time.Compare)
		}
	}
	return cause, cause.Summary != ""
}

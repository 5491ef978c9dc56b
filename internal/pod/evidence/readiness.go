package evidence

import (
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// A ProbedContainer is a container with one of its probes.
type ProbedContainer struct {
	Spec   corev1.Container
	Status corev1.ContainerStatus
	// Starting is set if Probe is its startup probe.
	Probe    *corev1.Probe
	Starting bool
	// Port is the one that the probe connects to, if any. Target is invalid unless that is at the pod's own address.
	Port   uint16
	Target netip.AddrPort
}

// Sockets is what the kernel shows of the port of one container's probe.
type Sockets struct {
	// PID is the container's process through which its network namespace was read.
	PID int
	// Listening has all the TCP listeners there. Backlog counts the connections that wait to be accepted on the port.
	Listening []netip.AddrPort
	Backlog   int
	// Untouched is set if the namespace has never accepted or refused a TCP connection.
	Untouched bool
	// SynSent is when a connection from the node to the port was last seen to be unanswered.
	SynSent time.Time
}

// Condition returns one of the pod's conditions, which is zero if it is absent.
func Condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	return find(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
}

// UnreadyContainers lists those that run and, by the API, have not passed their startup or readiness probe.
func UnreadyContainers(pod *corev1.Pod) (unready []ProbedContainer) {
	for _, spec := range Containers(pod) {
		status, probe := StatusOf(pod, spec.Name), spec.ReadinessProbe
		if spec.StartupProbe != nil && (status.Started == nil || !*status.Started) {
			probe = spec.StartupProbe
		}
		if probe != nil && status.State.Running != nil && !status.Ready {
			unready = append(unready, Probed(pod, spec, probe))
		}
	}
	return unready
}

// Probed says where one of a container's probes goes.
func Probed(pod *corev1.Pod, spec corev1.Container, probe *corev1.Probe) ProbedContainer {
	c := ProbedContainer{Spec: spec, Status: StatusOf(pod, spec.Name), Probe: probe, Starting: probe == spec.StartupProbe}
	var host string
	var port intstr.IntOrString
	switch p := c.Probe; {
	case p.HTTPGet != nil:
		host, port = p.HTTPGet.Host, p.HTTPGet.Port
	case p.TCPSocket != nil:
		host, port = p.TCPSocket.Host, p.TCPSocket.Port
	case p.GRPC != nil:
		port = intstr.FromInt32(p.GRPC.Port)
	}
	c.Port = PortOf(c.Spec, port)
	address, _ := netip.ParseAddr(pod.Status.PodIP)
	if host != "" {
		given, _ := netip.ParseAddr(host)
		if given != address && (!given.IsLoopback() || !pod.Spec.HostNetwork) {
			return c
		}
		address = given
	}
	if c.Port != 0 {
		c.Target = netip.AddrPortFrom(address, c.Port)
	}
	return c
}

// PortOf looks up a port that is given by its name. It is zero for a name that the container does not declare.
func PortOf(c corev1.Container, port intstr.IntOrString) uint16 {
	for _, named := range c.Ports {
		if port.Type == intstr.String && named.Name == port.StrVal {
			return uint16(named.ContainerPort)
		}
	}
	return uint16(port.IntValue())
}

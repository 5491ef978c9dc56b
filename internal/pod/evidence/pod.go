package evidence

import (
	"cmp"
	"net/netip"
	"path"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Containers lists the pod's containers in the order in which the kubelet starts them; none for a nil pod.
func Containers(pod *corev1.Pod) []corev1.Container {
	if pod == nil {
		return nil
	}
	return slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
}

// SpecOf returns the spec of one of the pod's containers, which is zero if the pod is nil or has none of that name.
func SpecOf(pod *corev1.Pod, container string) corev1.Container {
	return find(Containers(pod), func(c corev1.Container) bool { return c.Name == container })
}

// StatusOf is SpecOf for the container's status.
func StatusOf(pod *corev1.Pod, container string) corev1.ContainerStatus {
	if pod == nil {
		return corev1.ContainerStatus{}
	}
	for _, list := range [][]corev1.ContainerStatus{pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses} {
		for _, status := range list {
			if status.Name == container {
				return status
			}
		}
	}
	return corev1.ContainerStatus{}
}

// IsInit reports whether the container is an init container or a sidecar.
func IsInit(pod *corev1.Pod, container string) bool {
	return pod != nil && slices.ContainsFunc(pod.Spec.InitContainers, func(c corev1.Container) bool { return c.Name == container })
}

// HooksOf returns the container's hooks, which are zero if it has none.
func HooksOf(spec corev1.Container) corev1.Lifecycle {
	return *cmp.Or(spec.Lifecycle, &corev1.Lifecycle{})
}

// Sidecar reports whether an init container is meant to keep running.
func Sidecar(init *corev1.Container) bool {
	return init.RestartPolicy != nil && *init.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// Restarts reports whether the kubelet runs the container again after that exit code. The container's own rules come
// first, then its policy, and then the pod's.
func Restarts(pod *corev1.Pod, container string, exitCode int32) bool {
	spec := SpecOf(pod, container)
	if slices.ContainsFunc(spec.RestartPolicyRules, func(r corev1.ContainerRestartRule) bool {
		return r.ExitCodes != nil && slices.Contains(r.ExitCodes.Values, exitCode) == (r.ExitCodes.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn)
	}) {
		return true
	}
	switch policy := cmp.Or(corev1.RestartPolicy(*cmp.Or(spec.RestartPolicy, new(corev1.ContainerRestartPolicy))), pod.Spec.RestartPolicy); {
	case policy == corev1.RestartPolicyNever:
		return false
	case policy == corev1.RestartPolicyOnFailure, IsInit(pod, container) && !Sidecar(&spec):
		return exitCode != 0
	}
	return true
}

// Initializing reports whether the API shows the pod as waiting for an init container, as kubectl's "Init:0/1" does.
func Initializing(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.InitContainers, func(init corev1.Container) bool {
		exit := StatusOf(pod, init.Name).State.Terminated
		return !Sidecar(&init) && (exit == nil || exit.ExitCode != 0)
	})
}

// HeldByFinalizer reports whether the kubelet is through with a deleted pod, and only finalizers keep it in the API.
func HeldByFinalizer(pod *corev1.Pod) bool {
	return len(pod.Finalizers) > 0 && pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 0
}

// DeletionGrace is the grace period with which the pod was deleted; zero if it was not.
func DeletionGrace(pod *corev1.Pod) time.Duration {
	return time.Duration(*cmp.Or(pod.DeletionGracePeriodSeconds, new(int64))) * time.Second
}

// Specs lists the containers of the API's copy of the pod.
func (s Subject) Specs() []corev1.Container { return Containers(s.API) }

// WaitingReason is why, by the API, the step's container waits; empty if it does not.
func (s Subject) WaitingReason() string {
	if waiting := StatusOf(s.API, s.Container).State.Waiting; waiting != nil {
		return waiting.Reason
	}
	return ""
}

// BackOff is the longest that the kubelet waits before it restarts a container, or pulls an image again.
const BackOff = 5 * time.Minute

// StatusLag is how long the API may take to show what the runtime did, on a busy node, without anything being wrong.
const StatusLag = 15 * time.Second

// PodState is where a pod is in its life.
type PodState string

// The states of a pod.
const (
	PodStarting PodState = "starting"
	PodRunning  PodState = "running"
	PodStopping PodState = "stopping"
	PodOrphaned PodState = "orphaned" // force-deleted, yet still on the node
	PodGone     PodState = "gone"     // nothing of it runs any more
)

const (
	// RetryPause is how soon the kubelet repeats a call that has failed, unless it backs off.
	RetryPause = 15 * time.Second
	// RetryWindow is how long after a failure a step still counts as being retried. The kubelet syncs each pod at least
	// every 90 s.
	RetryWindow = 100 * time.Second
)

// ResourceClaims names the ResourceClaims of a pod, as far as they have been made.
func ResourceClaims(pod *corev1.Pod) (names []string) {
	for _, claim := range pod.Spec.ResourceClaims {
		if claim.ResourceClaimName != nil {
			names = append(names, *claim.ResourceClaimName)
		}
	}
	for _, status := range pod.Status.ResourceClaimStatuses {
		if status.ResourceClaimName != nil {
			names = append(names, *status.ResourceClaimName)
		}
	}
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		names = append(names, extended.ResourceClaimName)
	}
	return names
}

// HostPaths lists the paths of the node that the pod can write to. A pod that has any is an agent of the node.
func HostPaths(pod *corev1.Pod) (paths []string) {
	for _, c := range Containers(pod) {
		for _, mount := range c.VolumeMounts {
			for _, v := range pod.Spec.Volumes {
				if v.Name == mount.Name && v.HostPath != nil && !mount.ReadOnly {
					paths = append(paths, path.Clean(v.HostPath.Path))
				}
			}
		}
	}
	return paths
}

// Ready reports whether the API has the pod as Ready.
func Ready(pod *corev1.Pod) bool {
	return Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
}

// FirstUnready names the first container that keeps the pod from being Ready, by the API; empty if there is none.
func FirstUnready(pod *corev1.Pod) string {
	return find(Containers(pod), func(c corev1.Container) bool { return !StatusOf(pod, c.Name).Ready }).Name
}

// Restarted reports whether a container of the pod runs, and not for the first time.
func Restarted(pod *corev1.Pod) bool {
	again := func(s corev1.ContainerStatus) bool {
		return s.State.Running != nil && s.LastTerminationState.Terminated != nil
	}
	return slices.ContainsFunc(pod.Status.ContainerStatuses, again) || slices.ContainsFunc(pod.Status.InitContainerStatuses, again)
}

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

package integration

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

type containerRole string

const (
	initRole    containerRole = "init container"
	sidecarRole containerRole = "sidecar"
	appRole     containerRole = "container"
)

type hookKind string

const (
	noHook      hookKind = "none"
	instantExec hookKind = "exec true"
	briefExec   hookKind = "exec sleep"
	httpHook    hookKind = "HTTP"
	sleepHook   hookKind = "sleep"
)

type sigtermReaction string

const (
	exitsOnSigterm  sigtermReaction = "exits on"
	drainsOnSigterm sigtermReaction = "drains on"
	ignoresSigterm  sigtermReaction = "ignores"
)

const (
	// briefSeconds is how long a healthy init container takes, and a hook that takes any time.
	briefSeconds = 2
	// drainSeconds fits in the shortest grace period after a hook.
	drainSeconds = 4
)

// drawnContainer has the features of one container. An init container has no hook, and never gets SIGTERM.
type drawnContainer struct {
	name               string
	role               containerRole
	postStart, preStop hookKind
	sigterm            sigtermReaction
	// pulled is set if the node lacks its image.
	pulled bool
}

// drawnPod has the features of one pod, and its fault.
type drawnPod struct {
	name string
	// containers are in the order in which the kubelet starts them.
	containers    []drawnContainer
	restartPolicy corev1.RestartPolicy
	graceSeconds  int64
	// fault is nil for a healthy pod.
	fault *podFault
	// target is the container that has the fault. It is zero for a fault of the whole pod.
	target drawnContainer
}

// drawPods makes a third of the pods healthy. The faults are dealt from a shuffled deck, so that none comes twice before
// all have come once. A longer run of a seed begins with the pods of a shorter one.
func drawPods(seed uint64, count int) []drawnPod {
	random := rand.New(rand.NewPCG(seed, 0))
	pods := make([]drawnPod, count)
	var deck []int
	for i := range pods {
		if i%3 == 0 {
			pods[i] = drawFeatures(random)
		} else {
			if len(deck) == 0 {
				deck = random.Perm(len(podFaults))
			}
			pods[i], deck = drawWithFault(random, &podFaults[deck[0]]), deck[1:]
		}
		pods[i].name = fmt.Sprintf("pod-%03d", i)
	}
	return pods
}

// drawWithFault draws until the pod has a container that can have the fault.
func drawWithFault(random *rand.Rand, fault *podFault) drawnPod {
	for {
		p := drawFeatures(random)
		p.fault = fault
		p.graceSeconds = max(p.graceSeconds, fault.graceSeconds)
		if fault.fits == nil {
			return p
		}
		if fitting := slices.DeleteFunc(slices.Clone(p.containers), func(c drawnContainer) bool { return !fault.fits(p, c) }); len(fitting) > 0 {
			p.target = oneOf(random, fitting...)
			return p
		}
	}
}

func drawFeatures(random *rand.Rand) drawnPod {
	container := func(name string, role containerRole) drawnContainer {
		c := drawnContainer{name: name, role: role, postStart: noHook, preStop: noHook, pulled: random.IntN(5) == 0}
		if role != initRole {
			hooks := []hookKind{noHook, noHook, instantExec, briefExec, httpHook, sleepHook}
			c.postStart, c.preStop = oneOf(random, hooks...), oneOf(random, hooks...)
			c.sigterm = oneOf(random, exitsOnSigterm, drainsOnSigterm, ignoresSigterm)
		}
		return c
	}
	p := drawnPod{
		restartPolicy: oneOf(random, corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever),
		graceSeconds:  oneOf[int64](random, 12, 16, 20),
	}
	for _, name := range []string{"schema", "warmup"}[:oneOf(random, 0, 0, 1, 2)] {
		p.containers = append(p.containers, container(name, initRole))
	}
	if random.IntN(3) == 0 {
		p.containers = slices.Insert(p.containers, random.IntN(len(p.containers)+1), container("mesh", sidecarRole))
	}
	for _, name := range []string{lab.App, "exporter"}[:oneOf(random, 1, 2)] {
		p.containers = append(p.containers, container(name, appRole))
	}
	return p
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// spec describes the pod without its fault.
func (p drawnPod) spec(n *lab.Node) *corev1.Pod {
	pod := n.Pod(p.name, lab.Grace(p.graceSeconds), lab.RestartPolicy(p.restartPolicy))
	pod.Spec.Containers = nil
	for _, c := range p.containers {
		if c.role == appRole {
			pod.Spec.Containers = append(pod.Spec.Containers, c.spec(n))
		} else {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c.spec(n))
		}
	}
	return pod
}

func (c drawnContainer) spec(n *lab.Node) corev1.Container {
	spec := lab.Container(c.name)
	if c.pulled {
		spec.Image = n.NewImage(c.name, registry.RandomLayer(1024)).Ref
	}
	switch c.role {
	case initRole:
		spec.Command = []string{"sleep", fmt.Sprint(briefSeconds)}
		return spec
	case sidecarRole:
		spec.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	}
	spec.Lifecycle = &corev1.Lifecycle{PostStart: c.postStart.handler(n), PreStop: c.preStop.handler(n)}
	switch c.sigterm {
	case drainsOnSigterm:
		spec.Command = []string{"sh", "-c", fmt.Sprintf("trap 'sleep %d; exit 0' TERM; sleep 9999 & wait", drainSeconds)}
	case ignoresSigterm:
		spec.Command = []string{"sleep", "9999"}
	}
	return spec
}

func (h hookKind) handler(n *lab.Node) *corev1.LifecycleHandler {
	switch h {
	case instantExec:
		return lab.Exec("true")
	case briefExec:
		return lab.Exec("sleep", fmt.Sprint(briefSeconds))
	case httpHook:
		gate := n.NewGate()
		gate.Open()
		return gate.HTTP()
	case sleepHook:
		return &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: briefSeconds}}
	}
	return nil
}

func (h hookKind) isExec() bool { return h == instantExec || h == briefExec }

// takes is the least time that the hook needs.
func (h hookKind) takes() time.Duration {
	if h == briefExec || h == sleepHook {
		return briefSeconds * time.Second
	}
	return 0
}

func (p drawnPod) grace() time.Duration { return time.Duration(p.graceSeconds) * time.Second }

func (p drawnPod) String() string {
	fault := "healthy"
	if p.fault != nil {
		fault = p.fault.name
	}
	if p.target.name != "" {
		fault += " in " + p.target.name
	}
	parts := []string{fmt.Sprintf("%s (%s): restartPolicy %s, grace %s", p.name, fault, p.restartPolicy, p.grace())}
	for _, c := range p.containers {
		text := string(c.role) + " " + c.name
		if c.pulled {
			text += ", pulled"
		}
		if c.role != initRole {
			text += fmt.Sprintf(", postStart %s, preStop %s, %s SIGTERM", c.postStart, c.preStop, c.sigterm)
		}
		parts = append(parts, text)
	}
	return strings.Join(parts, "; ")
}

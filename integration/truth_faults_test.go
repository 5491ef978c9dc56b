package integration

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/crilens/crilens/integration/internal/lab"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// podFault is a fault of one pod that leaves the others alone, and the truth about it.
type podFault struct {
	name string
	// fits says which containers can have it. It is nil for a fault of the whole pod.
	fits func(drawnPod, drawnContainer) bool
	// arm sets the fault before the pod is created. The container is nil for a fault of the whole pod.
	arm func(*lab.Node, *corev1.Pod, *corev1.Container) armedFault

	// cause is the deepest true cause. The shallower ones are true as well.
	cause     string
	shallower []string
	// step is the step that it holds up, if that has a long budget in other pods.
	step string

	// inDeletion is set if the pod starts well, and then cannot be deleted.
	inDeletion bool
	// only is the runtime that can have it, if just one can.
	only lab.Component
	// passable is set if the kubelet goes on to the later containers, unless the target is an init container.
	passable bool
	// afterGrace is set if the step's budget counts from the end of the grace period.
	afterGrace bool
	// graceSeconds is the shortest grace period that outlasts the test's look at the fault.
	graceSeconds int64
}

// armedFault is a fault that is set for one pod. Only waitStruck must be there.
type armedFault struct {
	beforeDeletion, waitStruck, lift func()
}

var podFaults = slices.DeleteFunc([]podFault{
	{name: "CNI ADD hangs", arm: hungCNI(lab.CNIHang{}), cause: "cni-hung", step: "RunPodSandbox"},
	{name: "CNI ADD waits for a lock", arm: hungCNI(lab.CNIHang{Lock: true}), cause: "cni-hung", step: "RunPodSandbox"},
	{name: "CNI ADD fails", arm: failingCNI((*lab.Node).FailCNI), cause: "retry-loop", shallower: []string{"step-failed"}, step: "RunPodSandbox"},
	{name: "runc create hangs for the sandbox", arm: hungRunc("create"), cause: "oci-runtime-hung", step: "RunPodSandbox", only: lab.Containerd},
	{name: "a volume's ConfigMap is missing", arm: volumeOfNoConfigMap, cause: "volume-not-ready"},

	{name: "download stalls", fits: anyContainer, arm: stalledDownload, cause: "pull-stalled", step: "PullImage"},
	{name: "registry never answers", fits: anyContainer, arm: silentRegistry, cause: "pull-stalled", step: "PullImage"},
	{name: "image is missing", fits: anyContainer, arm: imageNotInRegistry, cause: "pull-failed", step: "PullImage", passable: true},
	{name: "envFrom's ConfigMap is missing", fits: anyContainer, arm: envOfNoConfigMap, cause: "container-config-error", shallower: []string{"retry-loop"}, passable: true},
	{name: "hostPath is a dead mount", fits: anyContainer, arm: deadHostPath, cause: "mount-blocked", shallower: []string{"runtime-blocked"}, step: "CreateContainer"},
	{name: "runc create hangs", fits: anyContainer, arm: hungRunc("create"), cause: "oci-runtime-hung", step: createsIn},
	{name: "runc start hangs", fits: anyContainer, arm: hungRunc("start"), cause: "oci-runtime-hung", step: "StartContainer"},
	{name: "program is missing", fits: isRestarted, arm: exitsAfter("absent"), cause: "crash-loop", shallower: []string{"step-failed"}, passable: true, only: lab.Containerd},
	{
		name: "program is missing at creation", fits: anyContainer, arm: createdWithoutProgram, cause: "retry-loop", shallower: []string{"step-failed"},
		step: "CreateContainer", passable: true, only: lab.CRIO,
	},
	{name: "container crashes", fits: isRestarted, arm: exitsAfter("sh", "-c", "sleep 1; exit 3"), cause: "crash-loop", passable: true},
	{name: "init container fails for good", fits: isFinalInit, arm: exitsAfter("sh", "-c", "exit 3"), cause: "container-failed"},
	{name: "init container never ends", fits: hasRole(initRole), arm: endlessInit, cause: "init-running"},
	{name: "startup probe never passes", fits: hasRole(sidecarRole), arm: failingStartupProbe, cause: "init-running"},
	{name: "readiness probe never passes", fits: hasRole(appRole), arm: failingReadinessProbe, cause: "not-ready", passable: true},
	{name: "exec postStart hangs", fits: hasHooks, arm: hungPostStart(execAtGate), cause: "hook-hung"},
	{name: "HTTP postStart hangs", fits: hasHooks, arm: hungPostStart(httpAtGate), cause: "hook-hung"},
	{
		name: "postStart fails", fits: func(p drawnPod, c drawnContainer) bool { return hasHooks(p, c) && isRestarted(p, c) },
		arm: failingPostStart, cause: "hook-failed", shallower: []string{"crash-loop"}, passable: true, afterGrace: true,
	},

	{name: "exec preStop hangs", fits: hasHooks, arm: hungPreStop(execAtGate), cause: "hook-hung", step: "PreStopHook", inDeletion: true, graceSeconds: 300},
	{name: "HTTP preStop hangs", fits: hasHooks, arm: hungPreStop(httpAtGate), cause: "hook-hung", step: "PreStopHook", inDeletion: true, graceSeconds: 300},
	{name: "runc kill hangs", fits: hasHooks, arm: hungRunc("kill"), cause: "oci-runtime-hung", step: "StopContainer", inDeletion: true, afterGrace: true},
	{
		name: "shim is stopped", arm: shimStoppedBeforeDeletion, cause: "shim-unresponsive", shallower: []string{"step-failed", "retry-loop"},
		step: "StopContainer", inDeletion: true, afterGrace: true, only: lab.Containerd,
	},
	{name: "CNI DEL hangs", arm: hungCNI(lab.CNIHang{OnDel: true}), cause: "cni-hung", step: "StopPodSandbox", inDeletion: true},
	{
		name: "CNI DEL fails", arm: failingCNI((*lab.Node).FailCNIDel), cause: "retry-loop", shallower: []string{"step-failed"},
		step: "StopPodSandbox", inDeletion: true, only: lab.Containerd, // CRI-O does not try it again
	},
	{name: "finalizer stays", arm: lastingFinalizer, cause: "finalizer", inDeletion: true, afterGrace: true},
}, func(f podFault) bool { return f.only != "" && f.only != lab.Runtime })

func anyContainer(drawnPod, drawnContainer) bool { return true }

func hasRole(role containerRole) func(drawnPod, drawnContainer) bool {
	return func(_ drawnPod, c drawnContainer) bool { return c.role == role }
}

func hasHooks(_ drawnPod, c drawnContainer) bool { return c.role != initRole }

func isRestarted(p drawnPod, c drawnContainer) bool {
	return c.role == sidecarRole || p.restartPolicy != corev1.RestartPolicyNever
}

func isFinalInit(p drawnPod, c drawnContainer) bool { return c.role == initRole && !isRestarted(p, c) }

type faultArmer = func(*lab.Node, *corev1.Pod, *corev1.Container) armedFault

func untilHit(fault *lab.Fault) armedFault {
	return armedFault{waitStruck: func() { fault.WaitHit() }, lift: fault.Lift}
}

func untilRunning(n *lab.Node, pod *corev1.Pod, c *corev1.Container, lift func()) armedFault {
	return armedFault{waitStruck: func() { n.WaitContainer(pod, c.Name) }, lift: lift}
}

func untilEvent(n *lab.Node, pod *corev1.Pod, reason string, parts ...string) armedFault {
	return armedFault{waitStruck: func() { n.WaitPodEvent(pod, reason, parts...) }}
}

func hungCNI(how lab.CNIHang) faultArmer {
	return func(n *lab.Node, pod *corev1.Pod, _ *corev1.Container) armedFault {
		return untilHit(n.HangCNI(pod, how))
	}
}

func failingCNI(fail func(*lab.Node, *corev1.Pod, string) *lab.Fault) faultArmer {
	return func(n *lab.Node, pod *corev1.Pod, _ *corev1.Container) armedFault {
		return untilHit(fail(n, pod, "the network agent is not running"))
	}
}

func hungRunc(verb string) faultArmer {
	return func(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
		how := lab.RuncHang{Verb: verb}
		if c != nil {
			how.Container = c.Name
		}
		return untilHit(n.HangRunc(pod, how))
	}
}

var noSuchObject = corev1.LocalObjectReference{Name: "absent"}

func volumeOfNoConfigMap(n *lab.Node, pod *corev1.Pod, _ *corev1.Container) armedFault {
	lab.Volume("settings", corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: noSuchObject}})(pod)
	return untilEvent(n, pod, "FailedMount")
}

func envOfNoConfigMap(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.EnvFrom = []corev1.EnvFromSource{{ConfigMapRef: &corev1.ConfigMapEnvSource{LocalObjectReference: noSuchObject}}}
	return untilEvent(n, pod, "Failed", noSuchObject.Name)
}

func stalledDownload(n *lab.Node, _ *corev1.Pod, c *corev1.Container) armedFault {
	image := n.StalledImage("stalled")
	c.Image = image.Ref
	return armedFault{waitStruck: func() { n.WaitStalled(image) }, lift: image.Lift}
}

func silentRegistry(n *lab.Node, _ *corev1.Pod, c *corev1.Container) armedFault {
	image := n.NewImage("silent", registry.RandomLayer(1024))
	image.StallResolving()
	c.Image = image.Ref
	return armedFault{waitStruck: func() { n.WaitStalled(image) }, lift: image.Lift}
}

func imageNotInRegistry(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.Image = registry.Host + "/" + n.Namespace + "/absent:v1"
	return untilEvent(n, pod, "Failed", "ErrImagePull")
}

func deadHostPath(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	mount := n.DeadMount()
	source := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: mount.Path}}
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "data", VolumeSource: source})
	c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "data", MountPath: "/data"})
	// The kubelet creates a container right after it has told of its image, so no other container may have that one.
	c.Image = n.NewImage("mounting", registry.RandomLayer(1024)).Ref
	armed := untilEvent(n, pod, "Pulled", c.Image)
	armed.lift = mount.Lift
	return armed
}

func exitsAfter(command ...string) faultArmer {
	return func(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
		c.Command = command
		return armedFault{waitStruck: func() {
			n.WaitPod(pod, "past an exit of "+c.Name, func(now *corev1.Pod) bool {
				return slices.ContainsFunc(slices.Concat(now.Status.InitContainerStatuses, now.Status.ContainerStatuses), func(s corev1.ContainerStatus) bool {
					return s.Name == c.Name && (s.State.Terminated != nil || s.LastTerminationState.Terminated != nil)
				})
			})
		}}
	}
}

func createdWithoutProgram(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.Command = []string{"absent"}
	return untilEvent(n, pod, "Failed", "container create failed")
}

func endlessInit(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.Command = nil // the image's own sleeps until SIGTERM
	return untilRunning(n, pod, c, nil)
}

// probeOfAClosedPort fails for longer than a test lasts before the kubelet would restart the container.
func probeOfAClosedPort() *corev1.Probe {
	closed := corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(81)}}
	return &corev1.Probe{ProbeHandler: closed, PeriodSeconds: 2, FailureThreshold: 600}
}

func failingStartupProbe(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.StartupProbe = probeOfAClosedPort()
	return untilEvent(n, pod, "Unhealthy")
}

func failingReadinessProbe(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.ReadinessProbe = probeOfAClosedPort()
	return untilEvent(n, pod, "Unhealthy")
}

type gatedHook func(*lab.Gate, *corev1.Pod) *corev1.LifecycleHandler

func execAtGate(gate *lab.Gate, pod *corev1.Pod) *corev1.LifecycleHandler {
	gate.Mount(pod)
	return lab.Exec(gate.Command()...)
}

func httpAtGate(gate *lab.Gate, _ *corev1.Pod) *corev1.LifecycleHandler { return gate.HTTP() }

func hungPostStart(hook gatedHook) faultArmer {
	return func(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
		gate := n.NewGate()
		c.Lifecycle.PostStart = hook(gate, pod)
		return untilRunning(n, pod, c, gate.Open)
	}
}

func failingPostStart(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
	c.Lifecycle.PostStart = lab.Exec("sh", "-c", "sleep 1; exit 3")
	return untilEvent(n, pod, "FailedPostStartHook")
}

func hungPreStop(hook gatedHook) faultArmer {
	return func(n *lab.Node, pod *corev1.Pod, c *corev1.Container) armedFault {
		gate := n.NewGate()
		c.Lifecycle.PreStop = hook(gate, pod)
		armed := untilEvent(n, pod, "Killing", c.Name)
		armed.lift = gate.Open
		return armed
	}
}

func shimStoppedBeforeDeletion(n *lab.Node, pod *corev1.Pod, _ *corev1.Container) armedFault {
	var shim *lab.Fault
	armed := untilEvent(n, pod, "Killing")
	armed.beforeDeletion, armed.lift = func() { shim = n.StopShim(pod) }, func() { shim.Lift() }
	return armed
}

func lastingFinalizer(n *lab.Node, pod *corev1.Pod, _ *corev1.Container) armedFault {
	pod.Finalizers = []string{"example.com/backup"}
	return armedFault{
		waitStruck: func() {
			n.WaitPod(pod, "in its final phase", func(now *corev1.Pod) bool { return now.Status.Phase != corev1.PodRunning })
		},
		lift: func() {
			n.Kubectl("patch", "pod", pod.Name, "--type=merge", `--patch={"metadata":{"finalizers":null}}`)
		},
	}
}

// stallNamedAfter is when a pull that stands still must no longer be called slow. The manual says 30 s.
const stallNamedAfter = 40 * time.Second

// lasts is how long the fault is left in force once it has struck: until its step is well past its budget.
func (p drawnPod) lasts() time.Duration {
	const forTheWarning = 5 * time.Second
	switch {
	case p.fault.cause == "pull-stalled":
		return stallNamedAfter + time.Second
	case p.fault.afterGrace:
		return p.grace() + truthBudget + forTheWarning
	}
	return truthBudget + forTheWarning
}

package kube

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/redact"
	"github.com/crilens/crilens/internal/text/safetext"
)

// Trim copies the fields that crilens uses. What it leaves out cannot leak: the environment, commands and their
// arguments, the URLs and headers of hooks, annotations, and the messages in which the kubelet quotes any of these.
func Trim(pod *corev1.Pod) *corev1.Pod {
	trimmed := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Labels: pod.Labels, Finalizers: pod.Finalizers,
			CreationTimestamp: pod.CreationTimestamp, DeletionTimestamp: pod.DeletionTimestamp,
			DeletionGracePeriodSeconds: pod.DeletionGracePeriodSeconds,
		},
		Spec: corev1.PodSpec{
			InitContainers: trimContainers(pod.Spec.InitContainers), Containers: trimContainers(pod.Spec.Containers),
			Volumes: trimVolumes(pod.Spec.Volumes), SecurityContext: pod.Spec.SecurityContext, HostNetwork: pod.Spec.HostNetwork,
			RuntimeClassName: pod.Spec.RuntimeClassName, ReadinessGates: pod.Spec.ReadinessGates,
			RestartPolicy: pod.Spec.RestartPolicy, TerminationGracePeriodSeconds: pod.Spec.TerminationGracePeriodSeconds,
		},
		Status: corev1.PodStatus{
			Phase: pod.Status.Phase, StartTime: pod.Status.StartTime, PodIP: pod.Status.PodIP,
			Reason: safetext.Name(pod.Status.Reason), Message: redact.PodMessage(pod.Status),
			InitContainerStatuses: trimStatuses(pod.Status.InitContainerStatuses),
			ContainerStatuses:     trimStatuses(pod.Status.ContainerStatuses),
		},
	}
	// While a resize is deferred, the status has the memory limit that is in force.
	for _, containers := range [][]corev1.Container{trimmed.Spec.InitContainers, trimmed.Spec.Containers} {
		for i, c := range containers {
			if now := evidence.StatusOf(pod, c.Name).Resources; now != nil && now.Limits.Memory().Value() != c.Resources.Limits.Memory().Value() {
				containers[i].Resources.Limits = now.Limits
			}
		}
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled || c.Type == corev1.PodReady || c.Type == corev1.ContainersReady || c.Type == corev1.DisruptionTarget ||
			slices.Contains(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: c.Type}) {
			trimmed.Status.Conditions = append(trimmed.Status.Conditions, corev1.PodCondition{
				Type: c.Type, Status: c.Status, Reason: safetext.Name(c.Reason), LastTransitionTime: c.LastTransitionTime,
			})
		}
	}
	if stuck := PodStuckOf(pod); stuck.Type != "" { // only to be compared with what crilens would write
		trimmed.Status.Conditions = append(trimmed.Status.Conditions, stuck)
	}
	trimmed.Spec.NodeName, trimmed.Spec.ResourceClaims = pod.Spec.NodeName, pod.Spec.ResourceClaims
	trimmed.Status.ResourceClaimStatuses = pod.Status.ResourceClaimStatuses
	trimmed.Status.ExtendedResourceClaimStatus = pod.Status.ExtendedResourceClaimStatus
	for _, debug := range pod.Spec.EphemeralContainers {
		common := corev1.EphemeralContainerCommon(trimContainers([]corev1.Container{corev1.Container(debug.EphemeralContainerCommon)})[0])
		trimmed.Spec.EphemeralContainers = append(trimmed.Spec.EphemeralContainers, corev1.EphemeralContainer{EphemeralContainerCommon: common})
	}
	if ref := metav1.GetControllerOfNoCopy(pod); ref != nil {
		trimmed.OwnerReferences = []metav1.OwnerReference{{Kind: ref.Kind, Name: ref.Name, Controller: ref.Controller}}
	}
	if hash, ok := pod.Annotations[corev1.MirrorPodAnnotationKey]; ok {
		trimmed.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: safetext.Name(hash)}
	}
	return trimmed
}

func trimContainers(containers []corev1.Container) []corev1.Container {
	trimmed := make([]corev1.Container, len(containers))
	for i, c := range containers {
		trimmed[i] = corev1.Container{
			Name: c.Name, Image: redact.Image(c.Image), ImagePullPolicy: c.ImagePullPolicy, RestartPolicy: c.RestartPolicy, RestartPolicyRules: c.RestartPolicyRules,
			VolumeMounts: c.VolumeMounts, VolumeDevices: c.VolumeDevices, Resources: corev1.ResourceRequirements{Limits: c.Resources.Limits},
		}
		trimmed[i].StartupProbe, trimmed[i].ReadinessProbe, trimmed[i].Ports = trimProbe(c.StartupProbe), trimProbe(c.ReadinessProbe), c.Ports
		trimmed[i].LivenessProbe = trimProbe(c.LivenessProbe)
		if l := c.Lifecycle; l != nil {
			trimmed[i].Lifecycle = &corev1.Lifecycle{PostStart: trimHook(l.PostStart), PreStop: trimHook(l.PreStop), StopSignal: l.StopSignal}
		}
	}
	return trimmed
}

// trimVolumes drops the free-form parts of volumes, in which people put logins.
func trimVolumes(volumes []corev1.Volume) []corev1.Volume {
	trimmed := make([]corev1.Volume, len(volumes))
	for i := range volumes {
		v := &trimmed[i]
		volumes[i].DeepCopyInto(v)
		switch {
		case v.Image != nil:
			v.Image.Reference = redact.Image(v.Image.Reference)
		case v.CSI != nil:
			v.CSI.VolumeAttributes = nil
		case v.FlexVolume != nil:
			v.FlexVolume.Options = nil
		case v.GitRepo != nil:
			v.GitRepo.Repository = ""
		}
	}
	return trimmed
}

// trimProbe keeps a probe's times, its port, and the name of its program.
func trimProbe(probe *corev1.Probe) *corev1.Probe {
	if probe == nil {
		return nil
	}
	host := func(host string) string {
		if address, err := netip.ParseAddr(host); host == "" || err == nil && address.Zone() == "" {
			return host
		}
		return "<name>"
	}
	trimmed := *probe
	trimmed.ProbeHandler = corev1.ProbeHandler{}
	switch {
	case probe.Exec != nil:
		trimmed.Exec = &corev1.ExecAction{Command: []string{safetext.Executable(probe.Exec.Command)}}
	case probe.HTTPGet != nil:
		trimmed.HTTPGet = &corev1.HTTPGetAction{Host: host(probe.HTTPGet.Host), Port: probe.HTTPGet.Port}
	case probe.TCPSocket != nil:
		trimmed.TCPSocket = &corev1.TCPSocketAction{Host: host(probe.TCPSocket.Host), Port: probe.TCPSocket.Port}
	case probe.GRPC != nil:
		trimmed.GRPC = &corev1.GRPCAction{Port: probe.GRPC.Port}
	}
	return &trimmed
}

func trimHook(hook *corev1.LifecycleHandler) *corev1.LifecycleHandler {
	switch {
	case hook == nil:
		return nil
	case hook.Exec != nil:
		return &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{safetext.Executable(hook.Exec.Command)}}}
	case hook.HTTPGet != nil:
		return &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Port: hook.HTTPGet.Port}}
	}
	return &corev1.LifecycleHandler{Sleep: hook.Sleep}
}

func trimStatuses(statuses []corev1.ContainerStatus) []corev1.ContainerStatus {
	trimmed := slices.Clone(statuses)
	for i, s := range statuses {
		trimmed[i] = corev1.ContainerStatus{
			Name: s.Name, ContainerID: s.ContainerID, RestartCount: s.RestartCount, Started: s.Started, Ready: s.Ready,
			State: trimState(s.State), LastTerminationState: trimState(s.LastTerminationState),
		}
	}
	return trimmed
}

func trimState(state corev1.ContainerState) corev1.ContainerState {
	if w := state.Waiting; w != nil {
		state.Waiting = &corev1.ContainerStateWaiting{Reason: w.Reason, Message: cmp.Or(redact.WaitingMessage(w), rowOf(w.Reason, w.Message))}
	}
	if t := state.Terminated; t != nil {
		state.Terminated = &corev1.ContainerStateTerminated{
			ExitCode: t.ExitCode, Reason: t.Reason, ContainerID: t.ContainerID, StartedAt: t.StartedAt, FinishedAt: t.FinishedAt,
			// The known phrases are the first line, and the row's name is the last.
			Message: strings.TrimSuffix(redact.ExitMessage(t)+"\n"+rowOf(t.Reason, t.Message), "\n"),
		}
	}
	return state
}

// rowOf returns the name that the table of errors has for a message in a container's status, if any. The message itself
// may repeat a secret.
func rowOf(reason, message string) string {
	switch reason {
	case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable", "CreateContainerError",
		"ImageInspectError", "RunContainerError", "StartError":
		known, _ := errtable.Match(redact.Reported(message))
		return known.Name
	}
	return ""
}

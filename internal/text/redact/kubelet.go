package redact

import (
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// objectName matches the name of an object, a container, a volume or a key, all of which the API server validates.
const objectName = `[\w.-]{1,253}`

// configErrors are the kubelet's messages for a container or a volume that it cannot configure, up to where they begin to quote
// anything but a name. Its other messages may repeat a command or a variable.
var configErrors = regexp.MustCompile(`^(?:MountVolume\.SetUp failed for volume "` + objectName + `" ?: )?(` + strings.Join([]string{
	`(?:secret|configmap) "` + objectName + `" not found`,
	`couldn't find key ` + objectName + ` in (?:Secret|ConfigMap) ` + objectName + `/` + objectName + `$`,
	`(?:configmap|secret) references non-existent (?:config|secret) key: ` + objectName + `$`,
	`failed to sync (?:secret|configmap) cache`,
	`container has runAsNonRoot and image (?:will run as root|has non-numeric user)`,
	`container's runAsUser breaks non-root policy`,
	`failed to (?:prepare subPath|create subPath directory) for volumeMount "` + objectName + `"`,
	`services have not yet been read at least once`,
}, "|") + `)`)

// WaitingMessage returns the part of a waiting container's message that is known to hold no secret, if any.
func WaitingMessage(waiting *corev1.ContainerStateWaiting) string {
	if waiting.Reason != "CreateContainerConfigError" {
		return ""
	}
	return configError(waiting.Message)
}

func configError(text string) string {
	if m := configErrors.FindStringSubmatch(text); m != nil {
		return strings.Clone(m[1])
	}
	return ""
}

// PodMessage returns why the kubelet has ended or refused a pod. It words an eviction and a shortage from names and
// quantities. Any other message may repeat a plugin's error.
func PodMessage(status corev1.PodStatus) string {
	if status.Reason == "Evicted" || strings.HasPrefix(status.Reason, "OutOf") || status.Message == "" {
		return Error(status.Message)
	}
	return Logged(Reported(status.Message))
}

// ExitMessage returns the recognised reasons for which the runtime could not start a container. The message of one that
// did start is the container's own, and none of it is kept.
func ExitMessage(exit *corev1.ContainerStateTerminated) string {
	if exit.Reason != "StartError" {
		return ""
	}
	return strings.Join(Reasons(exit.Message), ": ")
}

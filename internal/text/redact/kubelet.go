package redact

import (
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// objectName matches the name of an object, a container, a volume or a key, all of which the API server validates.
const objectName = `[\w.-]{1,253}`

// configErrors are the kubelet's messages for a container that it cannot configure, up to where they begin to quote
// anything but a name. Its other messages may repeat a command or a variable.
var configErrors = regexp.MustCompile(`^(?:` + strings.Join([]string{
	`(?:secret|configmap) "` + objectName + `" not found`,
	`couldn't find key ` + objectName + ` in (?:Secret|ConfigMap) ` + objectName + `/` + objectName + `$`,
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
	return strings.Clone(configErrors.FindString(waiting.Message))
}

// ExitMessage returns the recognised reasons for which the runtime could not start a container. The message of one that
// did start is the container's own, and none of it is kept.
func ExitMessage(exit *corev1.ContainerStateTerminated) string {
	if exit.Reason != "StartError" {
		return ""
	}
	return strings.Join(Reasons(exit.Message), ": ")
}

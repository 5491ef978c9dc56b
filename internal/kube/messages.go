package kube

import (
	"github.com/crilens/crilens/internal/diagnose/errtable"
	"github.com/crilens/crilens/internal/text/redact"
)

// rowOf returns the name that the table of errors has for a message in a container's status, if any. The message itself
// may repeat a secret.
func rowOf(reason, message string) string {
	switch reason {
	case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable", "CreateContainerError",
		"RunContainerError", "StartError":
		known, _ := errtable.Match(redact.Reported(message))
		return known.Name
	}
	return ""
}

package proxy

import (
	"slices"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/crilens/crilens/internal/pod/step"
	"github.com/crilens/crilens/internal/text/redact"
)

// redactError returns a runtime's error text, bounded, and without the secrets that runtimes repeat in their errors.
// The caller of the call gets the original.
func redactError(name step.Name, request *message, text string) string {
	secrets, known := secretsOf(name, request)
	// The OCI runtime repeats commands and variables that came in an earlier call, or from the image.
	switch {
	case !known, name == step.StartContainer, name == step.ExecSync, name == "Exec":
		return redact.Outline(text, secrets...)
	case name == step.CreateContainer: // CRI-O runs the OCI runtime here
		return redact.Reported(text, secrets...)
	}
	return redact.Error(text, secrets...)
}

// secretsOf lists the values in a request that no output may show. known is false if it cannot tell them all.
func secretsOf(name step.Name, request *message) (secrets []string, known bool) {
	switch name {
	case step.CreateContainer:
		req, ok := decode[cri.CreateContainerRequest](request)
		config := req.GetConfig()
		secrets = slices.Concat(config.GetCommand(), config.GetArgs())
		for _, env := range config.GetEnvs() {
			secrets = append(secrets, string(env.GetValue()))
		}
		return secrets, ok && validImage(config.GetImage())
	case step.PullImage:
		req, ok := decode[cri.PullImageRequest](request)
		a := req.GetAuth()
		secrets = []string{a.GetUsername(), a.GetPassword(), a.GetAuth(), a.GetIdentityToken(), a.GetRegistryToken()}
		return secrets, ok && validImage(req.GetImage())
	case "ImageStatus", "RemoveImage": // both have the image as their first field
		req, ok := decode[cri.RemoveImageRequest](request)
		return nil, ok && validImage(req.GetImage())
	case step.ExecSync, "Exec": // both have the command as their second field
		req, ok := decode[cri.ExecSyncRequest](request)
		return req.GetCmd(), ok
	}
	return nil, true
}

// validImage is false for a name that may hold credentials, of which a parser's error repeats any part.
func validImage(spec *cri.ImageSpec) bool { return redact.Image(spec.GetImage()) == spec.GetImage() }

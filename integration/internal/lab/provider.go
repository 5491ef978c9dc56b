package lab

import (
	"fmt"
	"net"
	"path/filepath"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/crilens/crilens/integration/internal/lab/plugin"
	"github.com/crilens/crilens/integration/internal/lab/registry"
)

// The credential provider of Options.CredentialProvider. It gives this login for each PrivateImage,
// once the identity service at that address has answered.
const (
	ProviderUser, ProviderPassword = "robot-in-an-argument", "password-in-a-variable"
	IdentityService                = NodeIP + ":8169"
)

// providerFlags installs the provider, and returns the kubelet's flags for it.
func (n *Node) providerFlags() string {
	n.t.Helper()
	n.CopyProgram(build(n.t, "integration", "labdriver"), plugin.CredentialProvider)
	const config = "/etc/kubernetes/credential-providers.yaml"
	n.WriteFile(config, fmt.Sprintf(`
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: %s
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: ["%s/private/"]
  defaultCacheDuration: 0s
  args: [%q, %q]
  env: [{name: PASSWORD, value: %q}]
`, filepath.Base(plugin.CredentialProvider), registry.Host, IdentityService, ProviderUser, ProviderPassword))
	return " --image-credential-provider-config=" + config + " --image-credential-provider-bin-dir=" + filepath.Dir(plugin.CredentialProvider)
}

// PrivateImage publishes an image that needs the provider's login.
func (n *Node) PrivateImage(name string) *registry.Image {
	image := n.Registry.Add("private/"+name, oci.ImageConfig{}, n.Busybox)
	image.RequireLogin(ProviderUser, ProviderPassword)
	return image
}

// MuteIdentityService takes the provider's connections, and answers none until the fault is lifted.
func (n *Node) MuteIdentityService() *Fault {
	n.t.Helper()
	lifted := make(chan struct{})
	n.serveTCP(IdentityService, func(net.Conn) { <-lifted })
	return n.newFault(func() { close(lifted) })
}

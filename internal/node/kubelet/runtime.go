package kubelet

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/systemd"
)

// knownRuntimes is ordered by how surely a runtime's presence means that the kubelet uses it: containerd comes last,
// since Docker brings one along.
var knownRuntimes = []struct{ socket, program string }{
	{k3sEndpoint, "k3s"},
	{k3sEndpoint, "rke2"},
	{"/run/k0s/containerd.sock", "k0s"},
	{"/var/snap/microk8s/common/run/containerd.sock", "microk8s"},
	{"/run/crio/crio.sock", "crio"},
	{"/run/cri-dockerd.sock", "cri-dockerd"},
	{defaultEndpoint, "containerd"},
}

var programDirs = []string{"/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin", "/opt/bin", "/snap/bin"}

// DetectRuntime returns the path of the container runtime's socket, which need not exist yet. own is the socket that
// crilens listens on; no answer leads there. The first of known that is set is the answer, without a search.
func DetectRuntime(own string, known ...string) (string, error) {
	if path := cmp.Or(known...); path != "" {
		return path, nil
	}
	var dialed string
	if p, err := Find(); err == nil && p.ConfigErr == nil {
		dialed = p.RuntimeEndpoint
	}
	return detectRuntime("/", dialed, own)
}

// InstalledImageService returns the separate image endpoint that the kubelet had before it was redirected, if any.
func InstalledImageService() string {
	path, _ := os.Readlink(systemd.DirectImage)
	return path
}

// detectRuntime looks under root. dialed is the endpoint of the running kubelet, if any.
func detectRuntime(root, dialed, own string) (string, error) {
	under := func(path string) string { return filepath.Join(root, path) }
	ours := func(path string) bool {
		return strings.HasPrefix(socket.Canonical(path), socket.Canonical(under(systemd.RunDir))+"/") || socket.Canonical(path) == socket.Canonical(own)
	}
	if installed, err := os.Readlink(under(systemd.DirectRuntime)); err == nil && own == under(systemd.ProxySocket) {
		return installed, nil
	}
	// At boot neither the kubelet nor the runtime is up, but their files already name the socket.
	for _, path := range []string{dialed, endpointIn(under(defaultRootDir + "/config.yaml"))} {
		// While crilens is out of service its link names the runtime.
		target, _ := os.Readlink(path)
		switch linked := filepath.IsAbs(target); {
		case path == "", linked && ours(target):
		case !ours(path):
			return path, nil
		case linked:
			return target, nil
		}
	}
	for _, r := range knownRuntimes {
		if info, err := os.Stat(under(r.socket)); err == nil && info.Mode().Type() == fs.ModeSocket && !ours(under(r.socket)) {
			return under(r.socket), nil
		}
	}
	if path := endpointIn(under("/etc/crictl.yaml")); path != "" && !ours(path) {
		return path, nil
	}
	for _, r := range knownRuntimes {
		for _, dir := range programDirs {
			if _, err := os.Stat(under(filepath.Join(dir, r.program))); err == nil && !ours(under(r.socket)) {
				return under(r.socket), nil
			}
		}
	}
	return "", errors.New("found no container runtime on this host; name its socket with --runtime-endpoint")
}

// endpointIn returns the runtime's socket as the kubelet's config file or crictl's names it.
func endpointIn(path string) string {
	var file struct {
		Kubelet string `yaml:"containerRuntimeEndpoint"`
		Crictl  string `yaml:"runtime-endpoint"`
	}
	data, err := os.ReadFile(path)
	if err != nil || yaml.Unmarshal(data, &file) != nil {
		return ""
	}
	return socket.Path(cmp.Or(file.Kubelet, file.Crictl))
}

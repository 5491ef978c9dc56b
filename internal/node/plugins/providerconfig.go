package plugins

import (
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distribution/reference"
	"go.yaml.in/yaml/v3"
)

// provider is an entry of the kubelet's CredentialProviderConfig. Its arguments and environment are not decoded.
type provider struct {
	Name     string   `yaml:"name"`
	Patterns []string `yaml:"matchImages"`
}

// readConfig takes a file or, as the kubelet does from 1.33, a directory of them. It leaves out what it cannot read, and
// gives no error, which could quote the file.
func readConfig(place string) (providers []provider) {
	files := []string{place}
	if entries, err := os.ReadDir(place); err == nil {
		files = nil
		for _, entry := range entries {
			if slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
				files = append(files, filepath.Join(place, entry.Name()))
			}
		}
	}
	for _, file := range files {
		var config struct {
			Providers []provider `yaml:"providers"`
		}
		if data, err := os.ReadFile(file); err == nil && yaml.Unmarshal(data, &config) == nil {
			providers = append(providers, config.Providers...)
		}
	}
	return providers
}

// serves reports whether the kubelet asks the provider about the image. A pattern's host has a glob for each label, its
// port must be equal, and its path is a prefix.
func (p provider) serves(image string) bool {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return false
	}
	labels, port, repository := splitImage(named.Name())
	return slices.ContainsFunc(p.Patterns, func(pattern string) bool {
		globs, wantedPort, prefix := splitImage(pattern)
		return port == wantedPort && strings.HasPrefix(repository, prefix) && slices.EqualFunc(globs, labels, func(glob, label string) bool {
			matched, _ := path.Match(glob, label) // a malformed pattern matches nothing
			return matched
		})
	})
}

func splitImage(name string) (labels []string, port, repository string) {
	address, repository, _ := strings.Cut(name, "/")
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host = address
	}
	return strings.Split(host, "."), port, repository
}

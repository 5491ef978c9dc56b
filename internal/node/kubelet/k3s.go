package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The defaults of k3s.
const (
	k3sConfigFile = "/etc/rancher/k3s/config.yaml"
	k3sDataDir    = "/var/lib/rancher/k3s"
	k3sEndpoint   = "/run/k3s/containerd/containerd.sock"
)

// k3sUnpacked matches the place to which k3s unpacks the program that it runs.
var k3sUnpacked = regexp.MustCompile(`^(/.+)/data/[^/]+/bin/[^/]+$`)

// k3s is how a k3s process was configured.
type k3s struct {
	// flags are those of its config files, followed by those of its command line.
	flags   []string
	dataDir string
	// err says why some flags may be missing.
	err error
}

// k3sRunsKubelet rules out the other commands of k3s, its log writer, and a server that has no agent or none yet.
func (r procRoot) k3sRunsKubelet(p Process) bool {
	title := strings.Fields(strings.Join(r.Args(p.PID), " "))
	if len(title) < 2 || title[1] != "server" && title[1] != "agent" {
		return false
	}
	_, err := os.Stat(r.k3s(p).kubeconfig())
	return err == nil
}

// k3s takes the command line from the process's unit, since k3s wipes its own to hide the secrets there.
func (r procRoot) k3s(p Process) k3s {
	exe := r.Link(p.PID, "exe")
	service, err := ReadService(UnitDirs, cmp.Or(p.Unit, "k3s.service"))
	if err != nil {
		service = &Service{}
	}
	return readK3s(exe, service.Argv(), cmp.Or(service.Env["K3S_CONFIG_FILE"].Text, k3sConfigFile))
}

func readK3s(exe string, argv []string, configFile string) k3s {
	var k k3s
	if len(argv) == 0 || filepath.Base(argv[0]) != string(K3s) {
		k.err, argv = errors.New("no systemd unit shows the command line of k3s"), nil
	}
	for _, arg := range argv {
		key, _, _ := strings.Cut(arg, "=")
		k.flags = append(k.flags, cmp.Or(map[string]string{"-c": "--config", "-d": "--data-dir"}[key], key)+arg[len(key):])
	}
	fromFiles, err := k3sConfigFlags(cmp.Or(flagValue(k.flags, "config"), configFile))
	k.flags, k.err = append(fromFiles, k.flags...), errors.Join(k.err, err)
	var unpackedIn string
	if m := k3sUnpacked.FindStringSubmatch(exe); m != nil {
		unpackedIn = m[1]
	}
	k.dataDir = cmp.Or(flagValue(k.flags, "data-dir"), unpackedIn, k3sDataDir)
	return k
}

// k3sConfigFlags merges the config file and its drop-ins. A key replaces its earlier values, unless it ends in "+".
func k3sConfigFlags(path string) (flags []string, err error) {
	dropIns, _ := filepath.Glob(path + ".d/*")
	dropIns = slices.DeleteFunc(dropIns, func(name string) bool {
		ext := strings.ToLower(filepath.Ext(name))
		return ext != ".yaml" && ext != ".yml"
	})
	for _, path := range append([]string{path}, dropIns...) {
		var document yaml.Node
		data, err := os.ReadFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return flags, err
		}
		if yaml.Unmarshal(data, &document) != nil {
			return flags, fmt.Errorf("%s is not valid YAML", path) // the parser's error could quote the cluster's token
		}
		if len(document.Content) == 0 {
			continue
		}
		for pairs := document.Content[0].Content; len(pairs) >= 2; pairs = pairs[2:] {
			key, adds := strings.CutSuffix(pairs[0].Value, "+")
			prefix, values := "--"+key+"=", pairs[1:2]
			if !adds {
				flags = slices.DeleteFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, prefix) })
			}
			if pairs[1].Kind == yaml.SequenceNode {
				values = pairs[1].Content
			}
			for _, value := range values {
				flags = append(flags, prefix+value.Value)
			}
		}
	}
	return flags, nil
}

func (k k3s) kubeconfig() string { return filepath.Join(k.dataDir, "agent/kubelet.kubeconfig") }

// settings puts together the flags that k3s gives its kubelet. The node's name is left to the client certificate.
func (k k3s) settings(cwd string) Settings {
	var extra []string
	for _, arg := range flagValues(k.flags, "kubelet-arg") {
		extra = append(extra, "--"+strings.TrimLeft(arg, "-"))
	}
	args := []string{"--kubeconfig=" + k.kubeconfig()}
	dir := filepath.Join(k.dataDir, "agent/etc/kubelet.conf.d")
	if _, err := os.Stat(filepath.Join(dir, "00-k3s-defaults.conf")); err == nil {
		// k3s has copied the user's own config file and directory into this one.
		args = slices.Concat(args, extra, []string{"--config=", "--config-dir=" + dir})
	} else {
		// Older versions pass their defaults as flags.
		endpoint := flagValue(k.flags, "container-runtime-endpoint")
		args = slices.Concat(args, []string{"--serialize-image-pulls=false", "--container-runtime-endpoint=" + cmp.Or(endpoint, k3sEndpoint)}, extra)
	}
	s := ReadSettings(args, cwd)
	s.markIncomplete(k.err)
	return s
}

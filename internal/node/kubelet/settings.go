package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/text/lazy"
)

// The kubelet's own defaults.
const (
	defaultRootDir        = "/var/lib/kubelet"
	defaultEndpoint       = "/run/containerd/containerd.sock"
	defaultRequestTimeout = 2 * time.Minute
)

// Settings is what a kubelet's flags and files say. Paths are absolute and endpoints are plain paths.
//
// The files are read as they are now, which is what the kubelet will use at its next start.
type Settings struct {
	// Kubeconfig is empty for a kubelet that has no API server.
	Kubeconfig string
	// HostnameOverride is empty when the node is named after the host.
	HostnameOverride string
	RootDir          string
	RuntimeEndpoint  string
	// ImageEndpoint equals RuntimeEndpoint unless it is set apart.
	ImageEndpoint string
	// PullLimit follows from serializeImagePulls and maxParallelImagePulls.
	PullLimit evidence.PullLimit
	// ProviderConfig and ProviderDir are the values of --image-credential-provider-config and -bin-dir. The latter is
	// as it was given, which is how the providers' command lines have it.
	ProviderConfig, ProviderDir string
	// RequestTimeout is runtimeRequestTimeout. It is zero if a config file that may set it could not be read.
	RequestTimeout time.Duration

	// ConfigFile and ConfigDir are the values of --config and --config-dir.
	ConfigFile, ConfigDir string
	// RuntimeFrom and ImageFrom say which flag or file set the endpoints.
	RuntimeFrom, ImageFrom Origin
	// ConfigErr is set when a config file could not be read, so that the endpoints may be wrong.
	ConfigErr error
}

// Origin is the place of a setting. The zero value is the kubelet's default.
type Origin struct {
	Flag bool
	File string
}

// ReadSettings interprets a kubelet's arguments, without the program's name. Relative paths start at cwd.
func ReadSettings(args []string, cwd string) Settings {
	abs := func(path string) string {
		if path == "" {
			return ""
		}
		if filepath.IsAbs(path) {
			return filepath.Clean(path)
		}
		return filepath.Join(cwd, path)
	}
	s := Settings{
		Kubeconfig:       abs(flagValue(args, "kubeconfig")),
		HostnameOverride: strings.ToLower(strings.TrimSpace(flagValue(args, "hostname-override"))),
		RootDir:          cmp.Or(abs(flagValue(args, "root-dir")), defaultRootDir),
		ConfigFile:       abs(flagValue(args, "config")),
		ConfigDir:        abs(flagValue(args, "config-dir")),
		ProviderConfig:   abs(flagValue(args, "image-credential-provider-config")),
		ProviderDir:      flagValue(args, "image-credential-provider-bin-dir"),
	}
	var pulls pullSettings
	err := s.readFiles(&pulls)
	pulls.applyFlags(args)
	for _, v := range flagValues(args, "container-runtime-endpoint") {
		s.RuntimeEndpoint, s.RuntimeFrom = v, Origin{Flag: true}
	}
	for _, v := range flagValues(args, "image-service-endpoint") {
		s.ImageEndpoint, s.ImageFrom = v, Origin{Flag: true}
	}
	for _, v := range flagValues(args, "runtime-request-timeout") {
		s.RequestTimeout, _ = time.ParseDuration(v)
	}
	s.PullLimit, s.RequestTimeout = pulls.limit(), cmp.Or(s.RequestTimeout, defaultRequestTimeout)
	s.markIncomplete(err)
	if s.ImageEndpoint == "" {
		s.ImageFrom = Origin{}
	}
	s.RuntimeEndpoint = cmp.Or(abs(socket.Path(s.RuntimeEndpoint)), defaultEndpoint)
	s.ImageEndpoint = cmp.Or(abs(socket.Path(s.ImageEndpoint)), s.RuntimeEndpoint)
	return s
}

// markIncomplete notes that some flags or files could not be read, and forgets the values that they may have changed.
func (s *Settings) markIncomplete(err error) {
	if err != nil {
		s.ConfigErr, s.PullLimit, s.RequestTimeout = errors.Join(s.ConfigErr, err), evidence.UnknownPullLimit, 0
	}
}

// readFiles applies the config file and then the drop-ins, in the kubelet's order.
func (s *Settings) readFiles(pulls *pullSettings) (err error) {
	if s.ConfigFile != "" {
		err = s.readFile(s.ConfigFile, pulls)
	}
	pulls.setDefaults()
	if s.ConfigDir == "" {
		return err
	}
	return errors.Join(err, filepath.WalkDir(s.ConfigDir, func(path string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() || filepath.Ext(path) != ".conf" {
			return err
		}
		return s.readFile(path, pulls)
	}))
}

func (s *Settings) readFile(path string, pulls *pullSettings) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var file struct {
		Runtime *string `yaml:"containerRuntimeEndpoint"`
		Image   *string `yaml:"imageServiceEndpoint"`
		Timeout *string `yaml:"runtimeRequestTimeout"`
	}
	if err := yaml.Unmarshal(data, &file); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if yaml.Unmarshal(data, pulls) != nil {
		pulls.invalid = true
	}
	if file.Runtime != nil {
		s.RuntimeEndpoint, s.RuntimeFrom = *file.Runtime, Origin{File: path}
	}
	if file.Timeout != nil {
		s.RequestTimeout, _ = time.ParseDuration(*file.Timeout)
	}
	if file.Image != nil {
		s.ImageEndpoint, s.ImageFrom = *file.Image, Origin{File: path}
	}
	return nil
}

// flagValue returns a flag's last value, or "" if it has none.
func flagValue(args []string, name string) (last string) {
	for _, value := range flagValues(args, name) {
		last = value
	}
	return last
}

func flagValues(args []string, name string) (values []string) {
	for i, arg := range args {
		key, v, inline := strings.Cut(arg, "=")
		switch {
		case !isFlag(key, name):
		case inline:
			values = append(values, v)
		case i+1 < len(args):
			values = append(values, args[i+1])
		}
	}
	return values
}

// isFlag reports whether key names the flag. The kubelet takes "_" for "-".
func isFlag(key, name string) bool { return strings.ReplaceAll(key, "_", "-") == "--"+name }

// pullSettings are the keys that limit pulls; nil where no file or flag has set them. Each file is decoded over the last,
// so a missing key keeps its value and a null resets it, as in the kubelet.
type pullSettings struct {
	Serialize   *bool  `yaml:"serializeImagePulls"`
	MaxParallel *int32 `yaml:"maxParallelImagePulls"`
	invalid     bool
}

// setDefaults does as the kubelet does after its config file, and again after the drop-ins.
func (p *pullSettings) setDefaults() {
	if p.Serialize == nil {
		p.Serialize = new(p.MaxParallel == nil || *p.MaxParallel < 2)
	}
}

// applyFlags reads --serialize-image-pulls, which as a boolean flag never takes the next argument for its value.
// maxParallelImagePulls has no flag.
func (p *pullSettings) applyFlags(args []string) {
	for _, arg := range args {
		if key, value, inline := strings.Cut(arg, "="); isFlag(key, "serialize-image-pulls") {
			serialize, err := strconv.ParseBool(value)
			p.Serialize, p.invalid = new(serialize || !inline), p.invalid || inline && err != nil
		}
	}
}

func (p *pullSettings) limit() evidence.PullLimit {
	p.setDefaults()
	switch {
	case p.invalid, p.MaxParallel != nil && (*p.MaxParallel < 1 || *p.Serialize && *p.MaxParallel > 1):
		return evidence.UnknownPullLimit // no kubelet starts with these, so the running one has others
	case *p.Serialize:
		return 1
	case p.MaxParallel == nil:
		return evidence.NoPullLimit
	}
	return evidence.PullLimit(*p.MaxParallel)
}

// KubeliteArgsFile is where MicroK8s keeps the kubelet's flags.
const KubeliteArgsFile = "/var/snap/microk8s/current/args/kubelet"

// kubeliteSettings reads the kubelet's flags as kubelite does: quotes are dropped, and variables are its own.
func kubeliteSettings(args, environ []string, cwd string) Settings {
	env := map[string]string{}
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	text, err := os.ReadFile(cmp.Or(flagValue(args, "kubelet-args-file"), KubeliteArgsFile))
	var flags []string
	for line := range strings.Lines(strings.NewReplacer(`"`, "", "'", "").Replace(string(text))) {
		if strings.HasPrefix(strings.TrimSpace(line), "#") {
			continue
		}
		for word := range strings.FieldsSeq(line) {
			flags = append(flags, os.Expand(word, func(name string) string { return env[name] }))
		}
	}
	s := ReadSettings(flags, cwd)
	s.markIncomplete(err)
	return s
}

// The defaults of k3s.
const (
	k3sConfigFile = "/etc/rancher/k3s/config.yaml"
	k3sDataDir    = "/var/lib/rancher/k3s"
	k3sEndpoint   = "/run/k3s/containerd/containerd.sock"
)

// k3sUnpacked matches the place to which k3s unpacks the program that it runs.
var k3sUnpacked = lazy.Regexp(`^(/.+)/data/[^/]+/bin/[^/]+$`)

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
	if m := k3sUnpacked().FindStringSubmatch(exe); m != nil {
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

package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/pod/evidence"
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

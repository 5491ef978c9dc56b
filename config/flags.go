package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
)

// A setting is a value that a flag and a variable can give too.
type setting struct {
	key   string // empty if it is not at the top of the file
	flag  string
	value *string
	check check
	path  bool // on the command line, it may be relative to the working directory
	usage string
	unset string // what holds while it is empty
}

func (c *Config) settings() []setting {
	return []setting{
		{"mode", "mode", (*string)(&c.Mode), modeName, false, "`mode`: proxy relays the kubelet's calls, observe leaves the kubelet alone", "proxy"},
		{"listen", "listen", &c.Listen, socketPath, true, "`socket` that the proxy serves", ""},
		{"runtimeEndpoint", "runtime-endpoint", &c.RuntimeEndpoint, socketPath, true, "the container runtime's `socket`", "detected"},
		{"imageEndpoint", "image-endpoint", &c.ImageEndpoint, socketPath, true, "the image service's `socket`", "the runtime's"},
		{"kubeconfig", "kubeconfig", &c.Kubeconfig, filePath, true, "`file` with credentials for the API server", "the kubelet's"},
		{"nodeName", "node-name", &c.NodeName, nodeName, false, "this node's `name` in the API", "the kubelet's"},
		{"adminSocket", "admin-socket", &c.AdminSocket, socketPath, true, "`socket` for status and explain", ""},
		{"metricsAddress", "metrics-address", &c.MetricsAddress, listenAddress, false, "`host:port` to serve /metrics on", "no TCP port"},
		{"", "otlp-endpoint", &c.Tracing.Endpoint, collectorAddress, false, "`address` of an OTLP collector", "the OTEL_* variables"},
	}
}

// Flags are the command-line flags of the configuration.
type Flags struct{ set *pflag.FlagSet }

// AddFlags adds --config, and a flag for each key that has one, to set.
func AddFlags(set *pflag.FlagSet) *Flags {
	set.String("config", "", "configuration `file` (default: "+DefaultFile+" if it exists)")
	for _, s := range Default().settings() {
		set.String(s.flag, "", fmt.Sprintf("%s (default: %s)", s.usage, *s.value+s.unset))
	}
	return &Flags{set}
}

// File returns the file that --config or CRILENS_CONFIG names, or "" if neither does.
func (f *Flags) File() string {
	name, _ := f.lookup("config")
	return name
}

// Load returns the configuration in force: a flag beats its CRILENS_* variable, which beats the file. It reads the
// file anew each time. Call it after the flags have been parsed.
func (f *Flags) Load() (*Config, error) {
	c, err := f.loadFile()
	if err != nil {
		return nil, err
	}
	defaults := Default().settings()
	for i, s := range c.settings() {
		text, source := f.lookup(s.flag)
		switch {
		case source == "":
		case strings.TrimSpace(text) == "":
			*s.value = *defaults[i].value
		default:
			if *s.value, err = s.parse(text); err != nil {
				return nil, fmt.Errorf("%s: %w", source, err)
			}
		}
	}
	if err := c.check(); err != nil {
		return nil, err
	}
	return c, nil
}

func (s setting) parse(text string) (string, error) {
	text, err := plainText(text)
	if err == nil && s.path && !strings.Contains(text, ":") {
		text, err = filepath.Abs(text)
	}
	if err != nil {
		return "", err
	}
	return s.check(text)
}

// lookup returns a flag's value or else its variable's, and which of them gave it. An empty variable gives nothing.
func (f *Flags) lookup(flag string) (value, source string) {
	if f.set.Changed(flag) {
		return f.set.Lookup(flag).Value.String(), "--" + flag
	}
	variable := "CRILENS_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
	if value := os.Getenv(variable); value != "" {
		return value, variable
	}
	return "", ""
}

func (f *Flags) loadFile() (*Config, error) {
	name := f.File()
	if name == "" {
		if _, err := os.Lstat(DefaultFile); errors.Is(err, fs.ErrNotExist) {
			return Default(), nil
		}
		name = DefaultFile
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, fmt.Errorf("cannot read the configuration: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the configuration: %w", err)
	}
	return decode(name, data)
}

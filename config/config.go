// Package config reads and checks the configuration of crilens, and answers which budgets and deadlines hold for a pod.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

const (
	// DefaultFile is read, if it exists, when no other file is named.
	DefaultFile = "/etc/crilens/config.yaml"

	maxFileSize = 1 << 20
	// kubeletLink is the symlink that an installed kubelet dials. It leads to the proxy or to the runtime.
	kubeletLink = "/run/crilens/cri.sock"
)

// Config is a checked configuration. Get one from Default, Parse or Flags.Load.
type Config struct {
	// Mode is empty if none was named, which means Proxy.
	Mode Mode
	// Endpoints are plain absolute paths.
	Listen string
	// These four are empty when they are to be detected.
	RuntimeEndpoint string
	ImageEndpoint   string
	Kubeconfig      string
	NodeName        string

	AdminSocket string
	// MetricsAddress is HOST:PORT, or empty for no TCP port.
	MetricsAddress string
	// MetricsWorkloads is how many workloads the histogram of starts may name.
	MetricsWorkloads int
	Tracing          Tracing
	Events           Events
	Probes           Probes
	History          History

	policy    *Policy
	overrides []override
	// blanks has a warning for each key that the file leaves empty.
	blanks []string
}

// Tracing says where spans go. Where a field is empty, the standard OTEL_* variables decide.
type Tracing struct {
	Endpoint string
	Protocol string // "grpc", "http/protobuf" or "http/json"
}

// Events says what is written to the API server.
type Events struct {
	Pod           bool `yaml:"pod"`
	Node          bool `yaml:"node"`
	NodeCondition bool `yaml:"nodeCondition"`
	PodCondition  bool `yaml:"podCondition"`
}

// History says how much is kept on disk of what was slow or stuck.
type History struct {
	// MaxSize is in bytes. Zero keeps nothing.
	MaxSize int64
}

// Probes says which collectors may run.
type Probes struct {
	// Goroutines allows reading the memory of the kubelet, the runtime, shims and plugins.
	Goroutines bool `yaml:"goroutines"`
	// Logs allows reading the logs of the kubelet, the runtime, the kernel and containers.
	Logs bool `yaml:"logs"`
}

// Default returns the configuration of an empty file.
func Default() *Config {
	return &Config{
		Listen:      "/run/crilens/proxy.sock",
		AdminSocket: "/run/crilens/admin.sock",
		Events:      Events{Pod: true, Node: true, NodeCondition: true, PodCondition: true},
		History:     History{MaxSize: 32 << 20},
		Probes:      Probes{Goroutines: true, Logs: true},
		policy:      defaultPolicy(),
	}
}

// Parse reads the text of a configuration file. Errors start with name and, where there is one, the line.
func Parse(name string, data []byte) (*Config, error) {
	c, err := decode(name, data)
	if err != nil {
		return nil, err
	}
	if err := c.check(); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return c, nil
}

// For returns the policy of the first override that matches pod, or else the node's. The caller must not change it.
// The zero Pod, for a call that belongs to no pod, matches no override.
func (c *Config) For(pod Pod) *Policy {
	for i := range c.overrides {
		if o := &c.overrides[i]; o.Match.selects(pod) {
			return o.policy
		}
	}
	return c.policy
}

// check refuses settings that are valid alone, but not together.
func (c *Config) check() error { return errors.Join(c.checkSockets(), c.checkMode()) }

// checkSockets refuses the combinations that would have crilens dial itself, or replace another socket.
func (c *Config) checkSockets() error {
	ours := map[string]string{"listen": c.Listen, "adminSocket": c.AdminSocket}
	all := map[string]string{"runtimeEndpoint": c.RuntimeEndpoint, "imageEndpoint": c.ImageEndpoint}
	maps.Copy(all, ours)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if all[key] == kubeletLink {
			return fmt.Errorf("%s: %s is reserved for the link that the kubelet dials", key, kubeletLink)
		}
		for _, own := range slices.Sorted(maps.Keys(ours)) {
			if own != key && ours[own] == all[key] {
				return fmt.Errorf("%s and %s are both %s; crilens needs a socket of its own for %s", own, key, all[key], own)
			}
		}
	}
	return nil
}

// Mode says whether crilens is in the kubelet's path.
type Mode string

// The modes.
const (
	// Proxy relays the kubelet's calls, and so can time and cut each of them.
	Proxy Mode = "proxy"
	// Observe leaves the kubelet alone, and infers the steps from the API server and the runtime.
	Observe Mode = "observe"
)

func modeName(s string) (string, error) {
	if mode := Mode(strings.ToLower(s)); mode == Proxy || mode == Observe {
		return string(mode), nil
	}
	return "", fmt.Errorf("%s is neither proxy nor observe", quote(s))
}

// checkMode refuses enforce in observe mode, where no call passes through crilens.
func (c *Config) checkMode() error {
	const problem = "enforce: in observe mode crilens is not in the kubelet's path, and can cut no call; remove it, or use mode proxy"
	if c.Mode != Observe {
		return nil
	}
	if c.policy.enforces() {
		return errors.New(problem)
	}
	if i := slices.IndexFunc(c.overrides, func(o override) bool { return o.policy.enforces() }); i >= 0 {
		return fmt.Errorf("overrides[%d].%s", i, problem)
	}
	return nil
}

func (p *Policy) enforces() bool {
	for _, deadline := range p.deadlines {
		if deadline > 0 {
			return true
		}
	}
	return p.PullStall > 0 || p.CancelOnDelete || p.ReportOnly
}

// Marshal writes c out in full, defaults included, as YAML that Parse reads back to the same settings.
func (c *Config) Marshal() []byte {
	var out limitedBuffer
	for _, s := range c.settings() {
		if s.key != "" {
			out.section(s.key, quoted(*s.value, s.unset))
		}
	}
	out.section("metricsWorkloads", c.MetricsWorkloads)
	out.section("tracing", struct{ Endpoint, Protocol *yaml.Node }{
		quoted(c.Tracing.Endpoint, "the OTEL_* variables, or else off"),
		quoted(c.Tracing.Protocol, "the OTEL_* variables, or else what the endpoint suggests"),
	})
	out.section("events", c.Events)
	out.section("probes", c.Probes)
	out.section("history", map[string]string{"maxSize": formatSize(c.History.MaxSize)})
	p := c.policy
	out.section("budgets", p.budgets)
	out.section("enforce", enforce{&p.ReportOnly, p.deadlines, new(limit(p.PullStall)), &p.CancelOnDelete})
	if len(c.overrides) > 0 {
		out.section("overrides", c.overrides)
	}
	return out.Bytes()
}

// quoted returns value in double quotes. If it is empty, unset follows as a comment that says what applies instead.
func quoted(value, unset string) *yaml.Node {
	n := &yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: value}
	if value == "" {
		n.LineComment = unset
	}
	return n
}

// A limitedBuffer refuses writes once it is past maxFileSize, since aliases can expand a small file to a huge one.
type limitedBuffer struct{ bytes.Buffer }

func (b *limitedBuffer) Write(p []byte) (int, error) {
	if b.Len() > maxFileSize {
		return 0, io.ErrShortWrite
	}
	return b.Buffer.Write(p)
}

// section appends one top-level key. It fails only on a full buffer, which decode detects by the length.
func (b *limitedBuffer) section(key string, value any) {
	encoder := yaml.NewEncoder(b)
	encoder.SetIndent(2)
	if encoder.Encode(map[string]any{key: value}) == nil {
		_ = encoder.Close()
	}
}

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

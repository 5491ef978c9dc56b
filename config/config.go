// Package config reads and checks the configuration of crilens, and answers which budgets and deadlines hold for a pod.
package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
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
	Tracing        Tracing
	Events         Events
	Probes         Probes
	History        History

	policy    *Policy
	overrides []override
	// blanks has a warning for each key that the file leaves empty.
	blanks []string
}

// Tracing says where spans go. Where a field is empty, the standard OTEL_* variables decide.
type Tracing struct {
	Endpoint string
	Protocol string // "grpc" or "http/protobuf"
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

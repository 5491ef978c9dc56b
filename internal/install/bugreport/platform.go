package bugreport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/kube"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/gomem"
	"github.com/crilens/crilens/internal/node/goroutines"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/markdown"
	"github.com/crilens/crilens/internal/relay/control"
)

// system describes the machine and its Linux.
func (g *gatherer) system(ctx context.Context) {
	p := &g.report.Platform
	var uname unix.Utsname
	if g.got("the kernel's version", unix.Uname(&uname)) {
		p.Kernel = unix.ByteSliceToString(uname.Release[:])
		p.Machine = fmt.Sprintf("%s, %d CPUs", unix.ByteSliceToString(uname.Machine[:]), runtime.NumCPU())
	}
	var cgroups unix.Statfs_t
	if g.got("the version of cgroups", unix.Statfs("/sys/fs/cgroup", &cgroups)) {
		if p.Cgroups = "v1"; cgroups.Type == unix.CGROUP2_SUPER_MAGIC {
			p.Cgroups = "v2"
		}
	}
	release, err := within(ctx, askLimit, func(context.Context) ([]byte, error) { return os.ReadFile("/etc/os-release") })
	if m := regexp.MustCompile(`(?m)^PRETTY_NAME=["']?([^"'\n]*)`).FindSubmatch(release); g.got("the system's name", err) && m != nil {
		p.OS = string(m[1])
	}
}

// programs describes the running crilens, the kubelet and the runtime, and reads the stacks of the last two.
func (g *gatherer) programs(ctx context.Context) {
	p := &g.report.Platform
	relays, err := within(ctx, askLimit, control.DirFor(g.cfg.AdminSocket).Relays)
	if err == nil {
		p.Running, err = running(relays)
	}
	g.got("the running crilens's version and mode", err)

	process, kubeletErr := within(ctx, askLimit, func(context.Context) (kubelet.Process, error) { return kubelet.Find() })
	p.KubeletUnit = process.Unit
	g.parts.Go(func() { g.fromAPI(ctx, process) })

	serving, _ := control.Find(relays, control.Serving)
	endpoint, runtimeErr := within(ctx, askLimit, func(context.Context) (string, error) {
		return kubelet.DetectRuntime(g.cfg.Listen, serving.Runtime, g.cfg.RuntimeEndpoint)
	})
	if g.got("the runtime's version", runtimeErr) {
		g.parts.Go(func() { g.runtimeVersion(ctx, endpoint) })
	}
	g.stacks(ctx,
		program{"the kubelet", func(context.Context) (int, error) { return process.PID, kubeletErr }},
		program{"the runtime", func(ctx context.Context) (int, error) {
			if runtimeErr != nil {
				return 0, runtimeErr
			}
			return socket.Listener(ctx, endpoint)
		}})
}

// running takes the mode from the process itself: the configuration may have changed since it started.
func running(relays []control.State) (string, error) {
	var all []string
	for _, relay := range relays {
		if relay.Role == control.Silent {
			return "", fmt.Errorf("process %d does not answer", relay.PID)
		}
		mode := config.Proxy
		if relay.Observes {
			mode = config.Observe
		}
		all = append(all, fmt.Sprintf("%s in %s mode (process %d, %s)", relay.Version, mode, relay.PID, relay.Role))
	}
	return cmp.Or(strings.Join(all, "; "), "none"), nil
}

func (g *gatherer) runtimeVersion(ctx context.Context, endpoint string) {
	version, err := within(ctx, 2*askLimit, func(ctx context.Context) (string, error) {
		name, version, err := cri.Version(ctx, endpoint)
		return name + " " + version, err
	})
	if g.got("the runtime's version", err) {
		g.report.Platform.Runtime = version
	}
}

// fromAPI reads the Node for the kubelet's version, and the names that are to be anonymized.
func (g *gatherer) fromAPI(ctx context.Context, process kubelet.Process) {
	g.known.Nodes = []string{cmp.Or(g.cfg.NodeName, process.HostnameOverride), kube.Hostname()}
	var node *corev1.Node
	client, err := within(ctx, askLimit, func(context.Context) (*kube.Client, error) { return observer.Connect(g.cfg, process) })
	if err == nil {
		node, err = within(ctx, 2*askLimit, client.Node)
	}
	if g.got("the kubelet's version, from the API server", err) {
		p := &g.report.Platform
		p.Kubelet = node.Status.NodeInfo.KubeletVersion
		if provider, _, ok := strings.Cut(node.Spec.ProviderID, "://"); ok {
			p.CloudProvider = provider
		}
		g.known.Nodes = append(g.known.Nodes, node.Name)
		for _, address := range node.Status.Addresses {
			g.known.Nodes = append(g.known.Nodes, address.Address)
		}
	}
	if !g.Anonymize {
		return
	}
	if err == nil {
		g.known.Images, err = within(ctx, 2*askLimit, client.Images)
	}
	g.got("the list of images, so some of their names may be left in", err)
}

// A program is one whose stacks are wanted, and the way to find its PID.
type program struct {
	title string
	find  func(context.Context) (int, error)
}

// stacks reads all goroutines of the programs, whichever pod they work for. It does not ask the observer, which keeps
// only those that it can tie to a step, and may itself be what hangs.
func (g *gatherer) stacks(ctx context.Context, programs ...program) {
	if !g.cfg.Probes.Goroutines {
		g.got("the goroutine stacks", errors.New("probes.goroutines is false, or the configuration cannot be read"))
		return
	}
	all := make([]markdown.Stacks, len(programs))
	var reading sync.WaitGroup
	for i, p := range programs {
		reading.Go(func() {
			var err error
			all[i], err = within(ctx, gatherLimit, p.stacks)
			g.got("the goroutine stacks of "+p.title, err)
		})
	}
	reading.Wait()
	g.report.Stacks = slices.DeleteFunc(all, func(s markdown.Stacks) bool { return len(s.Goroutines) == 0 })
}

// stacks may return some along with an error.
func (p program) stacks(ctx context.Context) (s markdown.Stacks, err error) {
	if s.Of.PID, err = p.find(ctx); err != nil {
		return s, err
	} else if s.Of.PID == 0 {
		return s, errors.New("its process is in another PID namespace")
	}
	stat, _ := proc.Node.Stat(s.Of.PID) // if it has ended, Look fails
	s.Of.Name = stat.Comm
	err = new(gomem.Cache).Look(s.Of.PID, func(process *gomem.Process) error {
		all, err := process.Goroutines()
		for _, g := range all {
			s.Goroutines = append(s.Goroutines, goroutines.Evidence(g))
		}
		return err
	})
	if err != nil {
		err = fmt.Errorf("%s: %w", s.Of, err)
	}
	return s, err
}

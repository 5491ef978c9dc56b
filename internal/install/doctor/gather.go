package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/host"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/proxy"
	"github.com/crilens/crilens/systemd"
)

const (
	// gatherLimit bounds all the questions together, as the doctor is called when things hang.
	gatherLimit = 8 * time.Second
	// askLimit bounds one question.
	askLimit = 4500 * time.Millisecond
)

// gather runs its queries concurrently. Each fills in fields of its own.
func gather(ctx context.Context, cfg *config.Config) (*node, error) {
	ctx, cancel := context.WithTimeout(ctx, gatherLimit)
	defer cancel()
	n := &node{cfg: cfg}
	if n.install, n.installErr = install.Installed(); errors.Is(n.installErr, os.ErrPermission) {
		return nil, errors.New("the sockets and the kubelet's files are root's; run this as root")
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	ask := func(question func(context.Context)) {
		asking.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, askLimit)
			defer cancel()
			question(ctx)
		})
	}
	ask(func(ctx context.Context) { n.systemd = host.AskSystemd(ctx) })
	ask(func(ctx context.Context) { n.historySize, n.historyErr = history.Check(ctx, history.Dir()) })
	if n.installErr == nil {
		_, err := os.Stat(systemd.BypassFile)
		n.bypassed = err == nil
		n.linkTarget, _ = os.Readlink(n.install.Link)
		ask(func(ctx context.Context) { n.unitState = install.UnitState(ctx, systemd.Service) })
	}
	var err error
	if n.relays, err = control.DirFor(cfg.AdminSocket).Relays(ctx); err != nil {
		return nil, err
	}
	if n.relay, _ = control.Find(n.relays, control.Serving); n.relay.PID != 0 {
		// Ping only a running relay: a connection to the socket that systemd holds would start one.
		if !n.relay.Observes {
			ask(func(ctx context.Context) { _, n.pingErr = proxy.Ping(ctx, n.relay.Listen) })
		}
		asking.Go(func() { n.askObserver(ctx) })
	}
	n.kubelet, n.kubeletErr = kubelet.Find()
	ask(func(ctx context.Context) {
		n.askRuntime(ctx)
		n.checkAccess()
	})
	return n, nil
}

// askObserver waits for an observer that has just started, as after a reload, to reach the API server and see the
// kubelet.
func (n *node) askObserver(ctx context.Context) {
	client := admin.NewClient(n.cfg.AdminSocket)
	n.health, n.healthErr = client.Health(ctx)
	for (n.health.APIConnecting || n.health.KubeletAwaited && !n.bypassed) && ctx.Err() == nil {
		time.Sleep(100 * time.Millisecond)
		if health, err := client.Health(ctx); ctx.Err() == nil {
			n.health, n.healthErr = health, err
		}
	}
}

func (n *node) askRuntime(ctx context.Context) {
	if n.runtime, n.runtimeErr = kubelet.DetectRuntime(n.cfg.Listen, n.relay.Runtime, n.cfg.RuntimeEndpoint, n.install.Runtime); n.runtimeErr != nil {
		return
	}
	if image := n.relay.Image; image != "" {
		n.imageErr = cri.Reachable(image)
	}
	n.runtimeName, n.runtimeVersion, n.runtimeErr = cri.Version(ctx, n.runtime)
}

// checkAccess lists what the collectors cannot read. It checks the relay's capabilities, which its observer inherits.
func (n *node) checkAccess() {
	pid := cmp.Or(n.relay.PID, os.Getpid())
	if process, err := procfs.NewProc(pid); err == nil {
		status, _ := process.NewStatus()
		for _, need := range []struct {
			anyOf      uint64
			unreadable string
		}{
			{1 << unix.CAP_SYS_PTRACE, "other processes (no CAP_SYS_PTRACE)"},
			{1 << unix.CAP_SYS_ADMIN, "kernel stacks (no CAP_SYS_ADMIN)"},
			{1<<unix.CAP_DAC_READ_SEARCH | 1<<unix.CAP_DAC_OVERRIDE, "the volumes of pods (no CAP_DAC_READ_SEARCH)"},
		} {
			if status.CapEff&need.anyOf == 0 {
				n.unreadable = append(n.unreadable, need.unreadable)
			}
		}
	}
	for _, file := range [][2]string{{"self/stack", "kernel stacks"}, {"self/syscall", "blocked system calls"}, {"locks", "file locks"}} {
		if _, err := os.Stat("/proc/" + file[0]); err != nil {
			n.unreadable = append(n.unreadable, fmt.Sprintf("%s (this kernel has no /proc/%s)", file[1], file[0]))
		}
	}
	if n.kubeletErr == nil {
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root%s/pods", pid, n.kubelet.RootDir)); err != nil {
			n.unreadable = append(n.unreadable, "the kubelet's directory "+n.kubelet.RootDir)
		}
	}
	if n.runtimeErr == nil && n.runtimeName != "containerd" {
		n.unreadable = append(n.unreadable, "shims and the progress of pulls (only containerd shows them)")
	}
}

package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/internal/probe/cri"
	"github.com/crilens/crilens/internal/probe/kubelet"
	"github.com/crilens/crilens/internal/report/admin"
	"github.com/crilens/crilens/proxy"
)

func ping(ctx context.Context, socket string) error {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	_, err := proxy.Ping(ctx, socket)
	return err
}

// askObserver gives one that has just started, as after a reload, the time to reach the API server.
func (n *node) askObserver(ctx context.Context) {
	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		askCtx, cancel := context.WithTimeout(ctx, askLimit)
		n.health, n.healthErr = admin.NewClient(n.cfg.AdminSocket).Health(askCtx)
		cancel()
		if !n.health.APIConnecting || time.Since(began) > 2*askLimit {
			return
		}
	}
}

func (n *node) askRuntime(ctx context.Context) {
	if n.runtime = cmp.Or(n.relay.Runtime, n.cfg.RuntimeEndpoint, n.install.Runtime); n.runtime == "" {
		if n.runtime, n.runtimeErr = kubelet.DetectRuntime(n.cfg.Listen); n.runtimeErr != nil {
			return
		}
	}
	if image := n.relay.Image; image != "" {
		n.imageErr = cri.Reachable(image)
	}
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	n.runtimeName, n.runtimeVersion, n.runtimeErr = cri.Version(ctx, n.runtime)
}

// lookForBlindSpots goes by the rights of the relay, whose observer has the same, and not by the doctor's own.
func (n *node) lookForBlindSpots() {
	pid := cmp.Or(n.relay.PID, os.Getpid())
	if process, err := procfs.NewProc(pid); err == nil {
		status, _ := process.NewStatus()
		for _, need := range []struct {
			capability uint
			blind      string
		}{
			{unix.CAP_SYS_PTRACE, "other processes (no CAP_SYS_PTRACE)"},
			{unix.CAP_SYS_ADMIN, "kernel stacks (no CAP_SYS_ADMIN)"},
			{unix.CAP_DAC_READ_SEARCH, "the volumes of pods (no CAP_DAC_READ_SEARCH)"},
		} {
			if status.CapEff&(1<<need.capability) == 0 {
				n.blind = append(n.blind, need.blind)
			}
		}
	}
	for _, file := range [][2]string{{"self/stack", "kernel stacks"}, {"self/syscall", "blocked system calls"}, {"locks", "file locks"}} {
		if _, err := os.Stat("/proc/" + file[0]); err != nil {
			n.blind = append(n.blind, fmt.Sprintf("%s (this kernel has no /proc/%s)", file[1], file[0]))
		}
	}
	if n.kubeletErr == nil {
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root%s/pods", pid, n.kubelet.RootDir)); err != nil {
			n.blind = append(n.blind, "the kubelet's folder "+n.kubelet.RootDir)
		}
	}
	if n.runtimeErr == nil && n.runtimeName != "containerd" {
		n.blind = append(n.blind, "shims and the progress of pulls (only containerd shows them)")
	}
}

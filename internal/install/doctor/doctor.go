// Package doctor checks a node's crilens from the outside, and says how to mend what is wrong. It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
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
	"github.com/crilens/crilens/internal/node/proc"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/pod/evidence"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/internal/text/safetext"
	"github.com/crilens/crilens/internal/view"
	"github.com/crilens/crilens/proxy"
	"github.com/crilens/crilens/systemd"
)

type verdict string

const (
	good    verdict = "ok"
	warning verdict = "warn"
	failure verdict = "FAIL"
	// skipped is for a check that does not apply, or that depends on one which failed.
	skipped verdict = "-"
)

type finding struct {
	verdict      verdict
	text, remedy string
}

func found(v verdict, format string, args ...any) finding {
	return finding{verdict: v, text: fmt.Sprintf(format, args...)}
}

func (f finding) try(format string, args ...any) finding {
	f.remedy = fmt.Sprintf(format, args...)
	return f
}

// node is what was gathered for the checks to judge.
type node struct {
	cfg       *config.Config
	configErr error

	install    systemd.Node
	installErr error
	bypassed   bool
	unitState  string
	linkTarget string
	systemd    evidence.Systemd

	relays []control.State
	// relay is the serving one, and has no PID if there is none.
	relay   control.State
	pingErr error

	runtime, runtimeName, runtimeVersion string
	runtimeErr                           error
	imageErr                             error

	kubelet    kubelet.Process
	kubeletErr error
	health     view.Health
	healthErr  error

	historySize int64
	historyErr  error

	// unreadable lists what the collectors cannot see.
	unreadable []string
}

var checks = []struct {
	name  string
	judge func(*node) finding
}{
	{"config", checkConfig},
	{"runtime", checkRuntime},
	{"systemd", checkSystemd},
	{"service", checkService},
	{"relay", checkRelay},
	{"observer", checkObserver},
	{"link", checkLink},
	{"kubelet", checkKubelet},
	{"API server", checkAPI},
	{"collector", checkCollector},
	{"probes", checkProbes},
	{"history", checkHistory},
}

// Run prints a line for each check, and returns an error if any failed. cfg stands in for a config that has configErr.
func Run(ctx context.Context, w io.Writer, cfg *config.Config, configErr error) error {
	n, err := gather(ctx, cfg)
	if err != nil {
		return err
	}
	n.configErr = configErr
	return n.report(w)
}

func (n *node) report(w io.Writer) error {
	failed := 0
	for _, check := range checks {
		f := check.judge(n)
		fmt.Fprintf(w, "%-4s  %-10s  %s\n", f.verdict, check.name, safetext.Message(f.text))
		if f.remedy != "" {
			fmt.Fprintf(w, "%18stry: %s\n", "", safetext.Message(f.remedy))
		}
		if f.verdict == failure {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d checks failed", failed, len(checks))
	}
	return nil
}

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
	ask(func(ctx context.Context) { n.systemd = host.AskSystemd(ctx, proc.Node.View()) })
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
}

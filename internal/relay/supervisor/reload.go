package supervisor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/cri"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/node/socket"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
	"github.com/crilens/crilens/tracing"
)

// predecessorWait is how long a hand-over waits for an older relay's short calls before it is refused.
const predecessorWait = 2 * time.Second

// execute carries out a reload or a release. If it fails, nothing has changed.
func (s *supervisor) execute(request control.Request) control.Reply {
	_ = systemd.Extend(2 * successorReadyLimit)
	if request.Op == control.Release {
		// A hand-over to a copy of this relay makes every client dial again, and so follow the symlink.
		return s.finishReload(s.handOver(selfExe, s.cfg.Marshal()))
	}
	return s.finishReload(s.reload(request.Force))
}

// finishReload logs how a reload went, and returns the reply to it.
func (s *supervisor) finishReload(successor int, err error) control.Reply {
	switch {
	case err != nil:
		s.Log.Error("reload failed; carrying on as before", "error", err)
		return control.Reply{Error: err.Error()}
	case successor != 0:
		s.Log.Info("handed over to a new relay", "pid", successor)
	default:
		s.Log.Info("reloaded the configuration")
	}
	return control.Reply{Successor: successor}
}

// reload returns the PID of the new relay, or zero if a new observer was enough.
func (s *supervisor) reload(force bool) (successor int, err error) {
	if _, err := os.Stat(s.binary); err != nil {
		return 0, fmt.Errorf("the binary is missing: %w", err)
	}
	// A new binary reads the config by itself, as it may know keys that this one does not.
	if socket.SameFile(s.binary, selfExe) {
		cfg, detected, err := s.loadChange()
		if err != nil {
			return 0, err
		}
		if slices.Equal(upstreams(cfg), upstreams(s.cfg)) {
			return 0, s.reconfigure(cfg, detected)
		}
	}
	if !force {
		if err := s.awaitPredecessors(); err != nil {
			return 0, err
		}
	}
	return s.handOver(s.binary, nil)
}

// loadChange reads the config for a reload, and refuses one that this process cannot move to.
func (s *supervisor) loadChange() (cfg *config.Config, detected bool, err error) {
	if cfg, detected, err = s.load(s.state.Load()); err == nil {
		err = checkChange(s.state.Load(), s.cfg.AdminSocket, cfg)
	}
	return cfg, detected, err
}

// load reads the config and fills in the endpoints. running is the relay that serves, if there is one.
func (s *supervisor) load(running *control.State) (cfg *config.Config, detected bool, err error) {
	if cfg, err = s.Load(); err != nil {
		return nil, false, err
	}
	for _, warning := range cfg.Warnings() {
		s.Log.Warn(warning)
	}
	if cfg.ImageEndpoint == "" && cfg.Listen == systemd.ProxySocket {
		cfg.ImageEndpoint = kubelet.InstalledImageService()
	}
	detected = cfg.RuntimeEndpoint == ""
	// Keep the runtime that was detected at the start: the kubelet's settings now name the relay instead.
	if detected && running != nil && s.detected {
		cfg.RuntimeEndpoint = running.Runtime
	}
	cfg.RuntimeEndpoint, err = kubelet.DetectRuntime(cfg.Listen, cfg.RuntimeEndpoint)
	return cfg, detected, err
}

// checkChange refuses a config that the running relay cannot be moved to, or that would cut the kubelet off.
func checkChange(running *control.State, adminSocket string, cfg *config.Config) error {
	if (cfg.Mode == config.Observe) != running.Observes {
		return errors.New(`the mode changes only with "crilens install", or with a restart where crilens is run by hand`)
	}
	if cfg.Listen != running.Listen || cfg.AdminSocket != adminSocket {
		return fmt.Errorf("listen (%s) and adminSocket (%s) change only with a restart", running.Listen, adminSocket)
	}
	if err := checkLoop(cfg); err != nil {
		return err
	}
	for _, endpoint := range upstreams(cfg) {
		if endpoint == running.Runtime || endpoint == running.Image {
			continue
		}
		if err := cri.Reachable(endpoint); err != nil {
			return fmt.Errorf("nothing serves the new endpoint: %w", err)
		}
	}
	return nil
}

// checkStart refuses to start on a dead endpoint while the installed runtime is up. Serving would cut the kubelet off
// from a runtime that works, whereas a failed start makes systemd point the kubelet's symlink at that runtime.
func checkStart(cfg *config.Config) error {
	installed, err := os.Readlink(systemd.DirectRuntime)
	if err != nil || cfg.Listen != systemd.ProxySocket || cri.Reachable(installed) != nil {
		return nil //nolint:nilerr // there is nothing to fail open to
	}
	return checkChange(&control.State{Listen: cfg.Listen, Runtime: installed, Image: kubelet.InstalledImageService()}, cfg.AdminSocket, cfg)
}

// reconfigure puts a config in force by replacing the observer.
func (s *supervisor) reconfigure(cfg *config.Config, detected bool) (err error) {
	next := s.sockets
	moved := cfg.MetricsAddress != s.cfg.MetricsAddress
	if moved {
		if next.metrics, err = listenMetrics(cfg.MetricsAddress); err != nil {
			return err
		}
	}
	err = s.monitor.replace(specFor(cfg, next))
	unused := next.metrics
	if err == nil {
		unused = s.sockets.metrics
		s.cfg, s.detected, s.sockets = cfg, detected, next
		s.relay.SetTrace(tracing.Enabled(cfg.Tracing.Endpoint, systemd.TracingEnv()...))
	}
	if moved {
		_ = unused.Close()
	}
	return err
}

// awaitPredecessors keeps relays from piling up behind calls that never end.
func (s *supervisor) awaitPredecessors() error {
	for deadline := time.Now().Add(predecessorWait); ; time.Sleep(50 * time.Millisecond) {
		relays, err := s.dir.Relays(context.Background())
		if err != nil {
			return err
		}
		i := slices.IndexFunc(relays, hasCalls)
		if i < 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("an older relay (process %d) is still finishing these calls:\n  %s\n"+
				`wait for them, or run "crilens reload --force" to add another relay beside it`,
				relays[i].PID, strings.Join(relays[i].Calls, "\n  "))
		}
	}
}

const (
	// successorVar marks a "crilens run" that a relay has started to replace itself.
	successorVar        = "_CRILENS_SUCCESSOR"
	successorReadyLimit = observerReadyLimit + selfCheckLimit
)

// handover is the first message to a successor, which may be of a later version: fields are only added.
//
// The successor reports once it serves beside the old relay. The old relay then tells systemd, sends an empty report
// as its go-ahead, and drains. Until that go-ahead the old relay is in charge, and nothing needs undoing.
type handover struct {
	From        control.State `json:"from"`
	AdminSocket string        `json:"adminSocket"`
	// MetricsAddress is where the inherited metrics socket listens. It is empty if there is no such socket.
	MetricsAddress string `json:"metricsAddress,omitempty"`
	Activated      bool   `json:"activated,omitempty"`
	Detected       bool   `json:"detected,omitempty"`
	Binary         string `json:"binary"`
	Restarts       uint64 `json:"restarts,omitempty"`
	// Config, if present, is used instead of the one on disk.
	Config []byte `json:"config,omitempty"`
}

// handOver starts program as the next relay and returns its PID once it has taken over.
func (s *supervisor) handOver(program string, cfg []byte) (int, error) {
	var out bytes.Buffer
	cmd := &exec.Cmd{
		Path: selfExe, Args: append([]string{s.binary, "detach", program, s.binary}, os.Args[1:]...),
		Env: append(systemd.SuccessorEnv(), successorVar+"=1"), Stdout: &out, Stderr: os.Stderr,
	}
	// Without a metrics socket, pass the admin socket twice: the Go runtime could reuse an unused descriptor number.
	l, err := startLinked(cmd, s.sockets.admin, cmp.Or(s.sockets.metrics, s.sockets.admin), s.sockets.proxy)
	if err != nil {
		return 0, fmt.Errorf("starting a new relay: %w", err)
	}
	defer l.close()
	waitErr := cmd.Wait()
	pid, err := strconv.Atoi(strings.TrimSpace(out.String()))
	if err != nil {
		return 0, fmt.Errorf("the new binary does not run: %s", cmp.Or(strings.TrimSpace(out.String()), fmt.Sprint(waitErr)))
	}
	process, _ := os.FindProcess(pid) // a pidfd, which never names another process
	defer func() { _ = process.Release() }()

	h := handover{
		From: *s.state.Load(), AdminSocket: s.cfg.AdminSocket, Activated: s.sockets.activated, Detected: s.detected,
		Binary: s.binary, Restarts: s.monitor.restarts.Load(), Config: cfg,
	}
	if s.sockets.metrics != nil {
		h.MetricsAddress = s.cfg.MetricsAddress
	}
	if err = awaitReady(l, h, successorReadyLimit); err == nil {
		err = systemd.HandOver(pid)
	}
	if err == nil {
		if err = send(l, report{}); err != nil {
			_ = systemd.HandOver(os.Getpid())
		}
	}
	if err != nil {
		_ = process.Kill()
		return 0, fmt.Errorf("the new relay (%s) did not take over: %w", s.binary, err)
	}
	s.setRole(control.Draining)
	// The successor closes the link once it takes commands.
	_ = l.conn.SetDeadline(time.Now().Add(selfCheckLimit))
	_ = l.in.Decode(new(report))
	return pid, nil
}

// Detach is the main function of "crilens detach PROGRAM ARGV...". It starts the program with the descriptors of a
// hand-over, prints its PID or the error, and exits, which makes the program a child of init.
func Detach(args []string) error {
	if len(args) < 2 || os.Getenv(successorVar) == "" {
		return errors.New(`only "crilens run" starts this process`)
	}
	null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	pid, err := syscall.ForkExec(args[0], args[1:], &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{uintptr(null), uintptr(null), uintptr(syscall.Stderr), linkFD, adminFD, metricsFD, proxyFD},
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		fmt.Printf("%s: %v\n", args[0], err)
		return nil
	}
	fmt.Println(pid)
	return nil
}

// takeOver replaces the relay that started this process.
func (s *supervisor) takeOver() error {
	var h handover
	_ = os.Unsetenv(successorVar)
	old, err := parentLink(&h)
	if err != nil {
		return err
	}
	defer old.close()
	if err := s.inherit(h); err != nil {
		old.fail(err)
		return err
	}
	if err = send(old, report{}); err == nil {
		err = old.in.Decode(new(report))
	}
	if err != nil {
		// The old relay has died, and whoever ran it will start another. Calls may have come this way meanwhile.
		s.setRole(control.Draining)
		close(s.retired)
		s.drain(false)
		return fmt.Errorf("the old relay ended during the hand-over: %w", err)
	}
	s.setRole(control.Serving)
	return nil
}

// inherit accepts calls last, so that a successor which fails has taken none.
func (s *supervisor) inherit(h handover) (err error) {
	s.sockets = sockets{admin: inherited(adminFD), metrics: inherited(metricsFD), proxy: inherited(proxyFD), activated: h.Activated}
	s.binary, s.detected = h.Binary, h.Detected
	s.monitor.restarts.Store(h.Restarts)
	if h.Config != nil {
		s.cfg, err = config.Parse("the configuration in force", h.Config)
	} else {
		s.cfg, s.detected, err = s.load(&h.From)
	}
	if err != nil {
		return err
	}
	if err := checkChange(&h.From, h.AdminSocket, s.cfg); err != nil {
		return err
	}
	if h.MetricsAddress == "" || h.MetricsAddress != s.cfg.MetricsAddress {
		_ = s.sockets.metrics.Close()
		s.openMetrics()
	}
	if err := s.prepare(); err != nil {
		return err
	}
	if err := s.monitor.replace(specFor(s.cfg, s.sockets)); err != nil {
		return err
	}
	return s.accept()
}

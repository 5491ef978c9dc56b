package supervisor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/systemd"
)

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

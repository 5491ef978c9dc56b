package main

import (
	"bufio"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/install/agent"
	"github.com/crilens/crilens/internal/install/doctor"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/relay/supervisor"
)

const kubeletTimeout = time.Minute

func installCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Put crilens between this node's kubelet and its runtime",
		Long: "Install the systemd units, point the kubelet at crilens, restart the kubelet, and check that its calls come through.\n" +
			"If they do not, everything is put back. Running pods keep running.\n" +
			"With --mode observe, install only a service that watches, and neither change nor restart the kubelet.\n" +
			"Run it again to apply a new binary or " + config.DefaultFile + ", or to finish an install that was cut short.",
		Example: "  sudo crilens install --dry-run\n  sudo crilens install\n  sudo crilens install --mode observe",
		Args:    cobra.NoArgs,
	}
	var o install.Options
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "show the plan and change nothing")
	cmd.Flags().BoolVar(&o.NoRestart, "no-restart", false, "do not restart the kubelet, as in an image build or cloud-init")
	cmd.Flags().BoolVar(&o.ServiceOnly, "service-only", false, "install the service, and leave the kubelet's configuration to you")
	cmd.Flags().StringVar(&o.Prefix, "prefix", "", "put the binary in `directory`/bin (default: /usr/local)")
	cmd.Flags().DurationVar(&o.Timeout, "timeout", kubeletTimeout, "how long to wait for the kubelet's calls before rolling back")
	flags := addConfigFlags(cmd, "mode", "runtime-endpoint")
	cmd.Flags().Lookup("mode").Usage = "`mode`: proxy or observe (default: the installed one, or else proxy)"
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := checkTimeout(o.Timeout); err != nil {
			return err
		}
		if file := flags.File(); file != "" && file != config.DefaultFile {
			return fmt.Errorf("the service reads %s, not %s; unset CRILENS_CONFIG", config.DefaultFile, file)
		}
		cfg, err := serviceConfig(cmd, flags)
		if err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
		return install.Install(cmd.Context(), withConfig(o, cmd, cfg))
	}
	return cmd
}

// serviceConfig is the configuration to install with. It refuses flags that the service, which reads the file, would undo.
func serviceConfig(cmd *cobra.Command, flags *config.Flags) (*config.Config, error) {
	cfg, err := flags.Load()
	if installed, _ := install.Installed(); err == nil && cfg.Mode == "" && installed.Observe {
		_ = cmd.Flags().Set("mode", string(config.Observe)) // the flag exists, and takes any text
		cfg, err = flags.Load()
	}
	if err != nil {
		return nil, err
	}
	file, err := addConfigFlags(cmd).Load()
	switch {
	case err != nil:
		return nil, err
	case file.Mode != "" && file.Mode != cfg.Mode:
		return nil, fmt.Errorf("--mode is %s, but %s has mode: %s", cfg.Mode, config.DefaultFile, file.Mode)
	case cfg.Mode == config.Observe && file.RuntimeEndpoint != cfg.RuntimeEndpoint:
		return nil, fmt.Errorf("in observe mode, name the runtime as runtimeEndpoint in %s", config.DefaultFile)
	}
	return cfg, nil
}

func uninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Undo crilens install",
		Long:  "Put the kubelet's files back, restart it, and remove what \"crilens install\" wrote, and the history. Running pods keep running.",
		Args:  cobra.NoArgs,
	}
	var o install.Options
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "show the plan and change nothing")
	cmd.Flags().BoolVar(&o.NoRestart, "no-restart", false, "leave the kubelet running, on a link to the runtime that lasts until the next boot")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return install.Uninstall(cmd.Context(), withConfig(o, cmd, configOrDefault(cmd, addConfigFlags(cmd))))
	}
	return cmd
}

func bypassCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bypass on|off",
		Short: "Send the kubelet straight to the runtime, or back through crilens",
		Long: "\"on\" takes crilens out of the kubelet's path without failing a call, and holds through crashes and boots.\n" +
			"\"off\" ends that, and starts crilens if systemd has given up on it. The kubelet comes back when it restarts.",
		Example:   "  sudo crilens bypass on\n  sudo crilens bypass off --restart-kubelet",
		ValidArgs: []string{"on", "off"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
	}
	restart := cmd.Flags().Bool("restart-kubelet", false, "with off: restart the kubelet without asking, if it is connected directly")
	timeout := cmd.Flags().Duration("timeout", kubeletTimeout, "how long to wait for the kubelet to follow")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := checkTimeout(*timeout); err != nil {
			return err
		}
		o := withConfig(install.Options{Timeout: *timeout}, cmd, configOrDefault(cmd, addConfigFlags(cmd)))
		if args[0] == "on" {
			return install.BypassOn(cmd.Context(), o)
		}
		return install.BypassOff(cmd.Context(), o, func() bool {
			return *restart || confirm(cmd, "Restart it now? Running pods keep running.")
		})
	}
	return cmd
}

// retireCommand is also run by the fail-open unit, after it has pointed the kubelet's symlink at the runtime.
func retireCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retire",
		Short: "Remove the conditions that a stopped crilens left on this node and its pods",
		Args:  cobra.NoArgs,
	}
	flags := addConfigFlags(cmd, "kubeconfig", "node-name")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return install.Retire(cmd.Context(), configOrDefault(cmd, flags))
	}
	return cmd
}

func checkTimeout(d time.Duration) error {
	if d <= 0 {
		return cli.Usage(fmt.Errorf("--timeout is %s, and must be positive", d))
	}
	return nil
}

func withConfig(o install.Options, cmd *cobra.Command, cfg *config.Config) install.Options {
	o.Config, o.Out = cfg, cmd.OutOrStdout()
	return o
}

// configOrDefault is for the commands that recover a node, which must work with a broken config too.
func configOrDefault(cmd *cobra.Command, flags *config.Flags) *config.Config {
	cfg, err := flags.Load()
	if err != nil {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning: going by the defaults:", err)
		return config.Default()
	}
	return cfg
}

// confirm asks a person. Without a terminal the answer is no.
func confirm(cmd *cobra.Command, question string) bool {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return false
	}
	fmt.Fprint(cmd.OutOrStdout(), question+" [y/N] ")
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that crilens works on this node",
		Long: "Check the sockets, the kubelet's route, the API server, the collector and what the probes can see.\n" +
			"Each failure comes with a remedy. The exit status is 1 if a check failed; warnings leave it 0.",
		Args: cobra.NoArgs,
	}
	flags := addConfigFlags(cmd, "config", "admin-socket", "runtime-endpoint")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := flags.Load()
		if err != nil {
			cfg = config.Default()
		}
		return doctor.Run(cmd.Context(), cmd.OutOrStdout(), cfg, err)
	}
	return cmd
}

// agentCommand is the container of the Helm chart's pod.
func agentCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "agent", Hidden: true, Args: cobra.NoArgs}
	address := cmd.Flags().String("readiness-address", "", "`host:port` on which to serve /ready")
	prefix := cmd.Flags().String("prefix", install.DefaultPrefix, "put the binary in `directory`/bin")
	uninstall := cmd.Flags().Bool("uninstall", false, "take crilens off the node")
	flags := addConfigFlags(cmd, "mode")
	_ = cmd.MarkFlagRequired("readiness-address")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		a := &agent.Agent{Log: slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))}
		o := install.Options{Timeout: kubeletTimeout, Prefix: *prefix}
		text := []byte(os.Getenv("CRILENS_AGENT_CONFIG"))
		cfg, err := config.Parse("the chart's config", text)
		switch mode := config.Mode(cmd.Flags().Lookup("mode").Value.String()); {
		case *uninstall:
			// The proxy runs with the node's file. An observer had only the chart's, which may name its kubeconfig.
			if mode != config.Observe || err != nil {
				cfg = configOrDefault(cmd, addConfigFlags(cmd))
			}
			a.Apply = func(ctx context.Context) error { return agent.Uninstall(ctx, withConfig(o, cmd, cfg), mode) }
		case mode == config.Observe:
			observeInPod(a, withConfig(o, cmd, config.Default()), flags, text)
		default:
			o = withConfig(o, cmd, cfg)
			a.Check = o.CheckKubelet
			a.Apply = func(ctx context.Context) error {
				if err != nil {
					return err
				}
				return agent.Install(ctx, o, text)
			}
		}
		l, err := net.Listen("tcp", *address)
		if err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		return a.Run(ctx, l)
	}
	return cmd
}

// observeInPod has the agent run the observer. Its configuration is a file in the pod's volume, where commands that are
// run in the pod find it too.
func observeInPod(a *agent.Agent, node install.Options, flags *config.Flags, text []byte) {
	var cfg *config.Config
	a.Apply = func(ctx context.Context) (err error) {
		if err := os.WriteFile(flags.File(), text, 0o600); err != nil {
			return err
		}
		if cfg, err = flags.Load(); err != nil {
			return err
		}
		return agent.RemoveProxy(ctx, node)
	}
	a.Then = func(ctx context.Context) error {
		_ = os.WriteFile("/proc/self/comm", []byte("crilens"), 0) // joining the node has named it "exe"
		return supervisor.RunObserver(ctx, supervisorOptions(flags, a.Log))
	}
	a.Check = func(ctx context.Context) error {
		_, err := admin.NewClient(cfg.AdminSocket).Health(ctx)
		return err
	}
}

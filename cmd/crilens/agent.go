package main

import (
	"context"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/install/agent"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/relay/supervisor"
)

// agentCommand is the container of the Helm chart's pod.
func agentCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "agent", Hidden: true, Args: cobra.NoArgs}
	address := cmd.Flags().String("readiness-address", "", "`host:port` on which to serve /ready")
	prefix := cmd.Flags().String("prefix", install.DefaultPrefix, "put the binary in `folder`/bin")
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

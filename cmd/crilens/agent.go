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
	"github.com/crilens/crilens/internal/agent"
	"github.com/crilens/crilens/internal/install"
)

// agentCommand is the container of the Helm chart's pod.
func agentCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "agent", Hidden: true, Args: cobra.NoArgs}
	address := cmd.Flags().String("readiness-address", "", "`host:port` on which to serve /ready")
	prefix := cmd.Flags().String("prefix", install.DefaultPrefix, "put the binary in `folder`/bin")
	uninstall := cmd.Flags().Bool("uninstall", false, "take crilens off the node")
	_ = cmd.MarkFlagRequired("readiness-address")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		a := &agent.Agent{Log: slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))}
		o := install.Options{Timeout: kubeletTimeout, Prefix: *prefix}
		if *uninstall {
			a.Apply = func(ctx context.Context) error { return agent.Uninstall(ctx, withNode(o, cmd, configOrDefault(cmd))) }
		} else {
			text := []byte(os.Getenv("CRILENS_AGENT_CONFIG"))
			cfg, err := config.Parse("the chart's config", text)
			o = withNode(o, cmd, cfg)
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

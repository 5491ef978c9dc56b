package main

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/relay/supervisor"
)

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run the proxy, or with --mode observe only watch",
		Long: "Forward the kubelet's calls to the container runtime, and report the ones that take too long.\n" +
			"With --mode observe, leave the kubelet alone, and infer the steps from the API server and the runtime.\n" +
			"SIGHUP reloads; SIGTERM and SIGINT stop. On a node, \"crilens install\" sets this up as a service.",
		Example: "  sudo crilens run --runtime-endpoint /run/containerd/containerd.sock",
		Args:    cobra.NoArgs,
	}
	flags := config.AddFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		log, flush := events.NewLog(os.Stderr, func() {})
		defer flush()
		options := supervisorOptions(flags, log)
		// A successor stays a relay, to tell its predecessor why the mode cannot change. Run reports a broken config.
		if cfg, err := flags.Load(); err == nil && cfg.Mode == config.Observe && !supervisor.IsSuccessor() {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
			defer stop()
			return supervisor.RunObserver(ctx, options)
		}
		// A call passes through five goroutines that each do little. With one thread to run them, none has to wake
		// another, and a large node pays no more than a small one.
		if os.Getenv("GOMAXPROCS") == "" {
			runtime.GOMAXPROCS(1)
		}
		return supervisor.Run(options)
	}
	return cmd
}

// detachCommand is the short-lived process between a relay and its successor.
func detachCommand() *cobra.Command {
	return &cobra.Command{
		Use: "detach", Hidden: true, DisableFlagParsing: true,
		RunE: func(_ *cobra.Command, args []string) error { return supervisor.Detach(args) },
	}
}

// observeCommand is the second process of "crilens run".
func observeCommand() *cobra.Command {
	return &cobra.Command{
		Use: "observe", Hidden: true, Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return supervisor.Observe(observe) },
	}
}

func supervisorOptions(flags *config.Flags, log *slog.Logger) supervisor.Options {
	return supervisor.Options{Load: flags.Load, Version: version, Log: log, Observe: observe, Retire: install.Retire}
}

func observe(ctx context.Context, a supervisor.ObserverOptions) error {
	return observer.Run(ctx, observer.Options{
		Installing: install.InProgress,
		Config:     a.Config, FeedDir: a.FeedDir, HistoryDir: history.Dir(), Version: version, Restarts: a.Restarts,
		Admin: a.Admin, Metrics: a.Metrics, Ready: a.Ready, Log: os.Stderr,
	})
}

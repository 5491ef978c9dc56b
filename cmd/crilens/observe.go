package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/relay/supervisor"
)

// observeCommand is the second process of "crilens run".
func observeCommand() *cobra.Command {
	return &cobra.Command{
		Use: "observe", Hidden: true, Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return supervisor.Observe(observe) },
	}
}

// runObserver is observe mode, in which the observer is the only process.
func runObserver(ctx context.Context, options supervisor.Options) error {
	return supervisor.RunObserver(ctx, options, supervisor.Observer{Run: observe, Retire: retire})
}

func observe(ctx context.Context, a supervisor.ObserverOptions) error {
	return observer.Run(ctx, observer.Options{
		Installing: install.InProgress,
		Config:     a.Config, FeedDir: a.FeedDir, HistoryDir: history.Dir(), Version: version, Restarts: a.Restarts,
		Admin: a.Admin, Metrics: a.Metrics, Ready: a.Ready, Log: os.Stderr,
	})
}

func retire(ctx context.Context, cfg *config.Config) error {
	return observer.Retire(ctx, cfg, install.KubeletSettings)
}

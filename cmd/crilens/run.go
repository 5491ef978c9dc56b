package main

import (
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/report/logs"
	"github.com/crilens/crilens/internal/supervisor"
)

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run the proxy",
		Long: "Forward the kubelet's calls to the container runtime, and report the ones that take too long.\n" +
			"SIGHUP reloads; SIGTERM and SIGINT stop. On a node, \"crilens install\" sets this up as a service.",
		Example: "  sudo crilens run --runtime-endpoint /run/containerd/containerd.sock",
		Args:    cobra.NoArgs,
	}
	flags := config.AddFlags(cmd.Flags())
	cmd.RunE = func(*cobra.Command, []string) error {
		// A call passes through five goroutines that each do little. With one thread to run them, none has to wake
		// another, and a large node pays no more than a small one.
		if os.Getenv("GOMAXPROCS") == "" {
			runtime.GOMAXPROCS(1)
		}
		log, flush := logs.New(os.Stderr, func() {})
		defer flush()
		return supervisor.Run(supervisor.Options{Load: flags.Load, Version: version, Log: log})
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

package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/events"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/relay/control"
	"github.com/crilens/crilens/internal/relay/supervisor"
	"github.com/crilens/crilens/internal/text/redact"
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

// reloadLimit is well beyond the relay's own limits, and is met only if the relay freezes half-way.
const reloadLimit = 2 * time.Minute

func reloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Apply a new configuration or binary without failing a call",
		Long: "Have the running crilens read its configuration again, and wait for the outcome.\n" +
			"A new binary or endpoint also replaces the relay; the old one finishes its calls.\n" +
			"If the configuration or the binary is broken, nothing changes.\n\n" +
			"The flags only help to find the running crilens, which keeps the flags that it was started with.",
		Example: "  sudo crilens reload",
		Args:    cobra.NoArgs,
	}
	force := cmd.Flags().Bool("force", false, "replace the relay even while an older one is finishing its calls")
	flags := addConfigFlags(cmd, "config", "admin-socket")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := flags.Load()
		if err != nil {
			return fmt.Errorf("nothing was reloaded: %w", err)
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), reloadLimit)
		defer cancel()
		reply, err := control.DirFor(cfg.AdminSocket).Do(ctx, control.Request{Op: control.Reload, Force: *force})
		if err != nil {
			return fmt.Errorf("reload failed: %w", err)
		}
		if reply.Successor == 0 {
			fmt.Fprintln(cmd.OutOrStdout(), "Reloaded the configuration.")
			return nil
		}
		fmt.Fprintf(cmd.OutOrStdout(), "Process %d is the relay now; process %d ends when its calls have.\n", reply.Successor, reply.State.PID)
		return nil
	}
	return cmd
}

// addConfigFlags gives cmd only the named flags of the configuration. The file and the variables still apply.
func addConfigFlags(cmd *cobra.Command, names ...string) *config.Flags {
	all := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags := config.AddFlags(all)
	for _, name := range names {
		cmd.Flags().AddFlag(all.Lookup(name))
	}
	return flags
}

func configCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "config",
		Short: "Check the configuration and print the one in force",
		Long: "Check the configuration and print it with every default filled in.\n" +
			"A flag beats its CRILENS_* variable, which beats the file.",
		Example: "  crilens config --config new.yaml",
		Args:    cobra.NoArgs,
	}
	flags := config.AddFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := flags.Load()
		if err != nil {
			return err
		}
		shown := *cfg
		shown.Tracing.Endpoint = redact.URL(cfg.Tracing.Endpoint)
		_, err = cmd.OutOrStdout().Write(shown.Marshal())
		running, _ := kubelet.Find() // without one, its timeout is not known
		for _, warning := range cfg.WarningsFor(running.RequestTimeout) {
			fmt.Fprintln(cmd.ErrOrStderr(), "warning:", warning)
		}
		return err
	}
	return cmd
}

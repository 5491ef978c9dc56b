package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/relay/control"
)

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

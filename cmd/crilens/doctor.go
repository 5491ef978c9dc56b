package main

import (
	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install/doctor"
)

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

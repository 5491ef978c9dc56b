package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/node/kubelet"
	"github.com/crilens/crilens/internal/text/redact"
)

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

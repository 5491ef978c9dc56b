// Command crilens sits between the kubelet and the container runtime, and explains why a pod is stuck.
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/install/agent"
)

// version is set by the linker in a release.
var version = ""

// subcommands lists the commands in the order of the help text.
func subcommands() []*cobra.Command {
	return []*cobra.Command{
		statusCommand(),
		explainCommand(),
		historyCommand(),
		reportCommand(),
		runCommand(),
		installCommand(),
		uninstallCommand(),
		reloadCommand(),
		bypassCommand(),
		retireCommand(),
		doctorCommand(),
		configCommand(),
		versionCommand(),
		observeCommand(),
		detachCommand(),
		agentCommand(),
	}
}

// usageError is a mistake on the command line that only the command itself can detect. It exits with status 2.
type usageError struct{ error }

func main() {
	version = buildVersion()
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:           "crilens",
		Long:          "crilens sits between the kubelet and the container runtime, and says why a pod is stuck.",
		Example:       "  sudo crilens status\n  sudo crilens explain shop/web-0",
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate(versionLine() + "\n")
	// Cobra has accepted the command, its flags and its arguments by the time it runs this hook.
	accepted := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		if accepted = err == nil; !accepted {
			return err
		}
		return agent.EnterHost()
	}
	root.AddCommand(subcommands()...)

	cmd, err := root.ExecuteC()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, "crilens:", strings.TrimSpace(err.Error()))
	if !accepted || errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "Run \"%s --help\" for usage.\n", cmd.CommandPath())
		os.Exit(2)
	}
	os.Exit(1)
}

// Command crilens sits between the kubelet and the container runtime, and explains why a pod is stuck.
package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/install/agent"
	"github.com/crilens/crilens/internal/output/cli"
)

// version is set by the linker in a release.
var version = ""

func main() {
	version = buildVersion()
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:     "crilens",
		Long:    "crilens sits between the kubelet and the container runtime, and says why a pod is stuck.",
		Example: "  sudo crilens status\n  sudo crilens explain shop/web-0",
	}
	// Cobra's own flag takes a template for this line, and with text/template the linker drops no unused method.
	root.Flags().BoolFuncP("version", "v", "print the version", func(string) error {
		fmt.Println(versionLine())
		os.Exit(0)
		return nil
	})
	root.AddCommand( // in the order of the help text
		statusCommand(),
		explainCommand(),
		historyCommand(),
		startsCommand(),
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
	)
	os.Exit(cli.Execute(context.Background(), root, agent.EnterHost, func(err error) {
		fmt.Fprintln(os.Stderr, "crilens:", strings.TrimSpace(err.Error()))
	}))
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), versionLine())
			return err
		},
	}
}

func versionLine() string {
	return fmt.Sprintf("crilens %s (%s, %s/%s)", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// buildVersion prefers the linker's version to the one that the go command derives from the module or the checkout.
func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "(devel)" {
		return cmp.Or(version, info.Main.Version, "devel")
	}
	return cmp.Or(version, "devel")
}

// Command kubectl-crilens is the kubectl plugin that says why pods are stuck, with nothing but a kubeconfig.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as in kubectl
	"k8s.io/klog/v2"

	"github.com/crilens/crilens/internal/text/safetext"
)

// version is set by the linker in a release.
var version = ""

// completer is the name under which kubectl looks for this plugin's completions.
const completer = "kubectl_complete-crilens"

// usageError is a mistake on the command line that only the command itself can detect. It exits with status 2.
type usageError struct{ error }

func main() {
	klog.SetLogger(logr.Discard()) // what matters of client-go's log comes back as errors
	if info, ok := debug.ReadBuildInfo(); ok {
		version = cmp.Or(version, info.Main.Version)
	}
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:               "kubectl-crilens",
		Annotations:       map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl crilens"},
		Long:              "Say why pods are stuck, from what crilens and Kubernetes have told the API server.",
		Example:           "  kubectl crilens status -A\n  kubectl crilens explain -n shop deploy/web",
		Version:           version,
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	// Cobra has accepted the command, its flags and its arguments by the time it runs this hook.
	accepted := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := cmd.ValidateFlagGroups()
		accepted = err == nil
		return err
	}
	conn := newConnection(root)
	root.AddCommand(statusCommand(conn), explainCommand(conn))
	if strings.TrimSuffix(filepath.Base(os.Args[0]), ".exe") == completer {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}

	// Further signals are caught too, so that none keeps the pod of --debug-node from being removed.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	cmd, err := root.ExecuteContextC(ctx)
	interrupted := ctx.Err() != nil
	stop()
	if err == nil {
		return
	}
	prefix := "error: "
	for line := range strings.Lines(strings.TrimSpace(err.Error())) {
		if line = strings.TrimSpace(line); interrupted && prefix != "" {
			line = "interrupted"
		}
		fmt.Fprintln(os.Stderr, prefix+safetext.Line(line, 4*safetext.MaxMessage))
		prefix = ""
	}
	if !accepted || errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "Run \"%s --help\" for usage.\n", cmd.CommandPath())
		os.Exit(2)
	}
	os.Exit(1)
}

// Command kubectl-crilens is the kubectl plugin that says why pods are stuck, with nothing but a kubeconfig.
package main

import (
	"cmp"
	"context"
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

	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/text/safetext"
)

// version is set by the linker in a release.
var version = ""

// completer is the name under which kubectl looks for this plugin's completions.
const completer = "kubectl_complete-crilens"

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
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	conn := newConnection(root)
	root.AddCommand(statusCommand(conn), explainCommand(conn), waitCommand(conn), startsCommand(conn), historyCommand(conn), reportCommand(conn))
	if strings.TrimSuffix(filepath.Base(os.Args[0]), ".exe") == completer {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}

	// Further signals are caught too, so that none keeps the pod of --debug-node from being removed.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	status := cli.Execute(ctx, root, func() error { return nil }, func(err error) {
		lines := strings.Split(strings.TrimSpace(err.Error()), "\n")
		if ctx.Err() != nil {
			lines[0] = "interrupted"
		}
		lines[0] = "error: " + lines[0]
		for _, line := range lines {
			fmt.Fprintln(os.Stderr, safetext.Line(strings.TrimSpace(line), 4*safetext.MaxMessage))
		}
	})
	stop()
	os.Exit(status)
}

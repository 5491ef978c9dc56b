package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/terminal"
)

func statusCommand(conn *connection) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "status",
		Short:             "List the pods that are stuck, grouped by cause",
		Example:           "  kubectl crilens status -A\n  kubectl crilens status -n shop -l app=web --watch",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	var scope cluster.Scope
	cmd.Flags().SortFlags = false
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "list the pods of all namespaces")
	cmd.Flags().StringVarP(&scope.Selector, "selector", "l", "", "only the pods that match this label `selector`")
	cmd.Flags().StringVar(&scope.Node, "node", "", "only the pods on the node of this `name`")
	watch := cmd.Flags().BoolP("watch", "w", false, "keep the list up to date until interrupted")
	flags := newAnswerFlags(cmd)
	cmd.MarkFlagsMutuallyExclusive("watch", "debug-node")
	completeFlag(cmd, "node", conn.complete(nodes))
	completeFlag(cmd, "selector", cobra.NoFileCompletions)

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if _, err := labels.Parse(scope.Selector); err != nil {
			return cli.Usage(fmt.Errorf("--selector: %w", err))
		}
		if flags.debugNode && scope.Node == "" {
			return cli.Usage(errors.New("--debug-node looks at one node: name it with --node"))
		}
		client, namespace, debug, err := flags.open(conn)
		if err != nil {
			return err
		}
		if !*everywhere {
			scope.Namespace = namespace
		}
		if *watch {
			show, fail := cli.Watch(*flags.format, "the API server", terminal.ShowCluster)
			return client.Watch(cmd.Context(), scope, show, fail)
		}
		status, err := client.Status(cmd.Context(), scope, debug)
		if err != nil {
			return err
		}
		return cli.Print(*flags.format, status, terminal.ClusterStatus)
	}
	return cmd
}

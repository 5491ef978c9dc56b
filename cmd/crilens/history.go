package main

import (
	"cmp"
	"encoding/json"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
)

func historyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "history",
		Short: "List what was slow or stuck on this node, and why",
		Long: "List the steps that passed their budgets, oldest first, and then the time lost to each cause.\n" +
			"It reads the history's files, so it works while crilens is stopped.",
		Example: "  sudo crilens history --since 24h\n  sudo crilens history -n shop -o json",
		Args:    cobra.NoArgs,
	}
	var since time.Time
	cli.SinceFlag(cmd, &since, "")
	namespace := addNamespaceFlags(cmd)
	q := newQuery(cmd, "config", "admin-socket")
	dir := addHistoryFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := q.load()
		if err != nil {
			return withRootHint(err)
		}
		ctx := cmd.Context()
		h, err := history.Read(ctx, *dir, history.Query{
			Since: since, Namespace: *namespace,
			Status: func() (view.Status, error) { return admin.NewClient(cfg.AdminSocket).Status(ctx, false) },
		})
		if err != nil {
			return withRootHint(err)
		}
		if cfg.History.MaxSize == 0 {
			h.Notes = append(h.Notes, "history.maxSize is 0, so nothing new is recorded.")
		}
		return cli.Print(q.output, h, terminal.Screen.History)
	}
	return cmd
}

// addNamespaceFlags adds -n, and -A so that a command line of the kubectl plugin works on a node too.
func addNamespaceFlags(cmd *cobra.Command) *string {
	namespace := cmd.Flags().StringP("namespace", "n", "", "only the pods of this `namespace`")
	cmd.Flags().BoolP("all-namespaces", "A", false, "the pods of all namespaces, which is the default")
	cmd.MarkFlagsMutuallyExclusive("namespace", "all-namespaces")
	return namespace
}

// addHistoryFlag adds --history-dir. Unlike the default, a directory that was asked for must exist.
func addHistoryFlag(cmd *cobra.Command) *string {
	dir := history.Dir()
	cmd.Flags().Func("history-dir", "read the history from this `directory`, such as from a copy (default: "+dir+")", func(s string) error {
		dir = s
		_, err := os.Stat(s)
		return err
	})
	return &dir
}

func startsCommand() *cobra.Command {
	cmd, asked := cli.StartsCommand("sudo crilens")
	namespace := addNamespaceFlags(cmd)
	each := cmd.Flags().Bool("each", false, "list each start as JSON, in place of the sums")
	q, dir := newQuery(cmd), addHistoryFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		list, err := history.ReadStarts(cmd.Context(), *dir, history.Query{Since: asked.Earliest(), Namespace: *namespace})
		if err != nil {
			return withRootHint(err)
		} else if *each {
			return json.NewEncoder(os.Stdout).Encode(list)
		}
		if q.output == cli.Text {
			list.Node = cmp.Or(list.Node, "this node")
		}
		return cli.Print(q.output, asked.Answer(list), terminal.Screen.Starts)
	}
	return cmd
}

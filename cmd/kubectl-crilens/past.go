package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
)

func startsCommand(conn *connection) *cobra.Command {
	cmd, q := cli.StartsCommand("kubectl crilens")
	open, format := conn.scopeFlags(cmd), formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, scope, err := open()
		if err != nil {
			return err
		}
		answer, err := client.Starts(cmd.Context(), scope, *q)
		if err != nil {
			return err
		}
		return cli.Print(*format, answer, func(s terminal.Screen, a view.Starts) error {
			a.Node = whereAsked(scope)
			return s.Starts(a)
		})
	}
	return cmd
}

func historyCommand(conn *connection) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "history",
		Short:   "List what was slow or stuck, and why",
		Long:    "List the steps that passed their budgets, from the chart's pods, or else as far as the events still hold them.",
		Example: "  kubectl crilens history -A --since 12h",
		Args:    cobra.NoArgs,
	}
	since := time.Unix(0, 0)
	cli.SinceFlag(cmd, &since, "")
	open, format := conn.scopeFlags(cmd), formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, scope, err := open()
		if err != nil {
			return err
		}
		h, err := client.History(cmd.Context(), scope, since)
		if err != nil {
			return err
		}
		return cli.Print(*format, h, func(s terminal.Screen, h view.History) error {
			h.Node = whereAsked(scope)
			return s.History(h)
		})
	}
	return cmd
}

// whereAsked heads an answer as a node's name does, so that one namespace is not taken for the cluster.
func whereAsked(scope cluster.Scope) string {
	nodes := cmp.Or(scope.Node, "all nodes")
	if scope.Namespace == "" {
		return nodes
	}
	return "namespace " + scope.Namespace + " on " + nodes
}

func reportCommand(conn *connection) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "report [POD]",
		Short:             "Write one Markdown file to attach to a bug report",
		Long:              "Write the report of a pod's node, of one node or of all to a file on this machine, and print its name.",
		Example:           "  kubectl crilens report -n shop web-0\n  kubectl crilens report --node n1 --anonymize",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: conn.completeTarget,
	}
	node := cmd.Flags().String("node", "", "only the node of this `name`")
	anonymize := cmd.Flags().Bool("anonymize", false, "replace the names of pods, namespaces, nodes and images, and addresses")
	file := cmd.Flags().StringP("file", "f", "", "the new `file` to write, or - for standard output (default: crilens-report-TIME.md)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, namespace, err := conn.open()
		if err != nil {
			return err
		}
		scope := cluster.Scope{Namespace: namespace, Node: *node, Pod: strings.Join(args, "")}
		text, notes, err := client.Report(cmd.Context(), scope, *anonymize)
		if errors.Is(err, cluster.ErrNoChart) && !*anonymize {
			notes = []string{"the report has only what the events still hold"}
			text, err = eventsReport(cmd, client, scope)
		}
		if err != nil {
			return err
		}
		for _, note := range notes {
			fmt.Fprintln(cmd.ErrOrStderr(), "warning:", note)
		}
		if *file != "-" {
			name := cmp.Or(*file, time.Now().UTC().Format("crilens-report-20060102-150405.md"))
			text, err = name+"\n", cli.WriteNewFile(name, text)
		}
		if err == nil {
			_, err = io.WriteString(cmd.OutOrStdout(), text)
		}
		return err
	}
	return cmd
}

// eventsReport is for a user who may ask no node. Indented, its text is a block of code that nothing in it can end.
func eventsReport(cmd *cobra.Command, client *cluster.Client, scope cluster.Scope) (string, error) {
	var text strings.Builder
	h, err := client.History(cmd.Context(), scope, time.Unix(0, 0))
	if h.Node = whereAsked(scope); err == nil {
		err = terminal.Screen{Out: &text}.History(h)
	}
	if pod, failed := client.ExplainPod(cmd.Context(), scope.Namespace, scope.Pod, cluster.Detail{}); err == nil && failed == nil {
		text.WriteString("\n")
		err = terminal.Screen{Out: &text}.Explain(pod.Explanation, true)
	}
	return "# crilens report\n" + strings.ReplaceAll("\n"+text.String(), "\n", "\n    ") + "\n", err
}

package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
)

func explainCommand(conn *connection) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain POD | KIND/NAME",
		Short: "Say what holds up a pod, a workload or a node, and what to do about it",
		Long: "Show the cause of a pod's wait, the evidence and advice, as far as your rights reach.\n" +
			"For a workload, show one pod for each cause.",
		Example: "  kubectl crilens explain -n shop web-0\n  kubectl crilens explain -n shop deploy/web -o json\n  kubectl crilens explain node/n1",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New(`name one pod, workload or node, as POD or KIND/NAME; "kubectl crilens status" lists them`)
			}
			return checkTarget(args[0])
		},
		ValidArgsFunction: conn.completeTarget,
	}
	cmd.Flags().SortFlags = false
	verbose := cmd.Flags().BoolP("verbose", "v", false, "also show all that the node has seen, and every step")
	flags := newAnswerFlags(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, namespace, debug, err := flags.open(conn)
		if err != nil {
			return err
		}
		target, detail := assess.ParseTarget(args[0]), cluster.Detail{Verbose: *verbose, Debug: debug}
		if target.Kind == "pod" {
			pod, err := client.ExplainPod(cmd.Context(), namespace, target.Name, detail)
			if err != nil {
				return err
			}
			return cli.Print(*flags.format, pod, func(s terminal.Screen, pod view.ClusterPod) error { return s.Explain(pod.Explanation, *verbose) })
		}
		explain := client.ExplainWorkload
		if target.Kind == "node" {
			explain = client.ExplainNode
		}
		workload, err := explain(cmd.Context(), namespace, target, detail)
		if err != nil {
			return err
		}
		return cli.Print(*flags.format, workload, func(s terminal.Screen, st view.ClusterStatus) error { return terminal.Workload(s, st, *verbose) })
	}
	return cmd
}

func checkTarget(text string) error {
	if t := assess.ParseTarget(text); t.Kind == "" || t.Name == "" || strings.Contains(t.Name, "/") {
		return fmt.Errorf("%q is neither POD nor KIND/NAME; the namespace goes in -n", text)
	}
	return nil
}

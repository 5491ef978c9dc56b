package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/cluster/assess"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
)

func waitCommand(conn *connection) *cobra.Command {
	var w cluster.Wait
	cmd := &cobra.Command{
		Use:               "wait POD | KIND/NAME | -l SELECTOR",
		Short:             "Show progress until pods are Ready, complete or deleted",
		Long:              "Follow a pod, a workload or a selector to its goal. If that is not reached, say why, and exit with 1.",
		Example:           "  kubectl crilens wait -n shop deploy/web --fail-fast\n  kubectl crilens wait -l app=web --for deleted --timeout 1m",
		Args:              func(_ *cobra.Command, args []string) error { return checkWait(&w, args) },
		ValidArgsFunction: conn.completeTarget,
	}
	cmd.Flags().SortFlags = false
	cmd.Flags().StringVarP(&w.Scope.Selector, "selector", "l", "", "wait for the pods that match this label `selector`")
	cmd.Flags().StringVar((*string)(&w.For), "for", "", "the `goal`: ready, complete or deleted (default: complete for a Job, else ready)")
	cmd.Flags().DurationVar(&w.Timeout, "timeout", 5*time.Minute, "how long to wait")
	cmd.Flags().BoolVar(&w.FailFast, "fail-fast", false, "give up as soon as a fault stands that waiting will not mend")
	format := formatFlag(cmd)
	logs := cli.LogsFlag(cmd, format)

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, namespace, err := conn.open()
		if err != nil {
			return err
		}
		client.Logs, w.Scope.Namespace = logs(), namespace
		if w.Show, w.Fail = cli.Watch(*format, "the API server", terminal.ShowWait); *format == cli.JSON {
			w.Show = func(view.ClusterStatus) error { return nil } // there is one document, at the end
		}
		status, err := client.Wait(cmd.Context(), &w)
		if len(status.Goals) == 0 || err == nil && *format == cli.Text {
			return err
		}
		return errors.Join(err, cli.Print(*format, status, func(s terminal.Screen, st view.ClusterStatus) error {
			fmt.Fprintln(s.Out)
			return terminal.Workload(s, st, false)
		}))
	}
	return cmd
}

// checkWait fills in the target and the goal.
func checkWait(w *cluster.Wait, args []string) error {
	if len(args) > 1 || len(args) == 1 == (w.Scope.Selector != "") {
		return errors.New("name one pod or workload, as POD or KIND/NAME, or give a selector with -l")
	}
	if _, err := labels.Parse(w.Scope.Selector); err != nil {
		return fmt.Errorf("--selector: %w", err)
	}
	for _, arg := range args {
		if err := checkTarget(arg); err != nil {
			return err
		}
		w.Target = assess.ParseTarget(arg)
	}
	natural := map[bool]cluster.Condition{true: cluster.Complete, false: cluster.Ready}[w.Target.Kind == "job"]
	switch w.For = cmp.Or(w.For, natural); {
	case w.For != cluster.Ready && w.For != cluster.Complete && w.For != cluster.Deleted:
		return fmt.Errorf("--for: %q is none of ready, complete and deleted", w.For)
	case w.Timeout <= 0:
		return errors.New("--timeout must be more than 0")
	case w.Target.Kind == "node", w.Target.Kind == "cronjob" && w.For != cluster.Deleted:
		return fmt.Errorf(`a %s has no goal to wait for; "kubectl crilens explain %s" says how it fares`, w.Target.Kind, w.Target)
	case assess.WorkloadKinds[w.Target.Kind] != "" && w.For != natural && w.For != cluster.Deleted:
		return fmt.Errorf("--for: a %s can be waited for until it is %s or deleted", w.Target.Kind, natural)
	}
	return nil
}

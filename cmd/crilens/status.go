package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/terminal"
)

const watchInterval = time.Second

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "List the pods that are stuck, starting or stopping",
		Long: "List any node problems, and then the pods that are stuck, failing, starting or stopping, worst first.\n" +
			"Where crilens is not running, it watches the node for a few seconds and answers from that.",
		Example: "  sudo crilens status\n  sudo crilens status --watch",
		Args:    cobra.NoArgs,
	}
	all := cmd.Flags().BoolP("all", "A", false, "also list the pods that have settled")
	watch := cmd.Flags().BoolP("watch", "w", false, "keep the list up to date until interrupted")
	q := newQuery(cmd, snapshotFlags...)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx := cmd.Context()
		if *watch {
			return watchStatus(ctx, q, *all)
		}
		return q.ask(ctx, func(source admin.Source) error {
			status, err := source.Status(ctx, *all)
			if err != nil {
				return err
			}
			return cli.Print(q.output, status, terminal.Screen.Status)
		})
	}
	return cmd
}

func watchStatus(ctx context.Context, q *query, all bool) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	show, fail := cli.Watch(q.output, "crilens", (*terminal.Watch).Show)
	err := q.ask(ctx, func(source admin.Source) error {
		answered := false
		return wait.PollUntilContextCancel(ctx, watchInterval, true, func(ctx context.Context) (done bool, err error) {
			status, err := source.Status(ctx, all)
			switch {
			case err == nil:
				answered, err = true, show(status)
			case answered && ctx.Err() == nil:
				// A source that has answered once is waited for: crilens may be restarting.
				err = fail(time.Now(), err)
			}
			return false, err
		})
	})
	if ctx.Err() != nil {
		return nil //nolint:nilerr // being interrupted is how a watch ends
	}
	return err
}

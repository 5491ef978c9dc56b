package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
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
	q := newQuery(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, screen := cmd.Context(), terminal.Detect(os.Stdout)
		if *watch {
			return watchStatus(ctx, q, screen, *all)
		}
		return q.ask(ctx, func(source admin.Source) error {
			status, err := source.Status(ctx, *all)
			switch {
			case err != nil:
				return err
			case q.output == asJSON:
				return jsonEncoder(screen.Out, "  ").Encode(status)
			}
			return screen.Status(status)
		})
	}
	return cmd
}

func watchStatus(ctx context.Context, q *query, screen terminal.Screen, all bool) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	frames := screen.Watch()
	show, fail := frames.Show, frames.Fail
	if q.output == asJSON {
		show = func(status view.Status) error { return jsonEncoder(screen.Out, "").Encode(status) }
		fail = func(_ time.Time, err error) error {
			_, err = fmt.Fprintln(q.cmd.ErrOrStderr(), "warning:", err)
			return err
		}
	}
	err := q.ask(ctx, func(source admin.Source) error {
		tick := time.NewTicker(watchInterval)
		defer tick.Stop()
		for first := true; ctx.Err() == nil; first = false {
			status, err := source.Status(ctx, all)
			switch {
			case err == nil:
				err = show(status)
			case !first && ctx.Err() == nil:
				// A source that has answered once is waited for: crilens may be restarting.
				err = fail(time.Now(), err)
			}
			if err != nil {
				return err
			}
			select {
			case <-tick.C:
			case <-ctx.Done():
			}
		}
		return nil
	})
	if ctx.Err() != nil {
		return nil //nolint:nilerr // being interrupted is how a watch ends
	}
	return err
}

package main

import (
	"errors"
	"os"
	"strconv"
	"strings"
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
	const sinceUsage = "leave out what ended before this `time`, such as \"2026-03-01 02:00\", or an age such as 90m or 7d"
	cmd.Flags().Func("since", sinceUsage, func(s string) (err error) {
		since, err = parseSince(s)
		return err
	})
	namespace := cmd.Flags().StringP("namespace", "n", "", "list only the pods of this `namespace`")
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

// addHistoryFlag adds --history-dir. Unlike the default, a directory that was asked for must exist.
func addHistoryFlag(cmd *cobra.Command) *string {
	dir := history.Dir()
	cmd.Flags().Func("history-dir", "read the history from this `folder`, such as from a copy (default: "+dir+")", func(s string) error {
		dir = s
		_, err := os.Stat(s)
		return err
	})
	return &dir
}

func parseSince(s string) (time.Time, error) {
	if age, err := time.ParseDuration(s); err == nil && age >= 0 {
		return time.Now().Add(-age), nil
	}
	if number, ok := strings.CutSuffix(s, "d"); ok {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			return time.Now().UTC().AddDate(0, 0, -int(days)), nil
		}
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, "2006-01-02 15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, s, time.Local); err == nil {
			return t, nil
		}
	}
	return time.Time{}, errors.New(`it is neither an age such as 90m or 7d, nor a time such as "2026-03-01 02:00"`)
}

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
	var since sinceFlag
	cmd.Flags().Var(&since, "since", "leave out what ended before this: an age such as 90m or 7d, or a time such as \"2026-03-01 02:00\"")
	namespace := cmd.Flags().StringP("namespace", "n", "", "list only the pods of this `namespace`")
	q := newQuery(cmd, "config", "admin-socket")
	dir := addHistoryFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := q.load()
		if err != nil {
			return withRootHint(err)
		}
		ctx := cmd.Context()
		h, err := history.Read(ctx, string(*dir), history.Query{
			Since: since.Time, Namespace: *namespace,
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

// historyDirFlag is the value of --history-dir. Unlike the default, one that was asked for must exist.
type historyDirFlag string

func addHistoryFlag(cmd *cobra.Command) *historyDirFlag {
	dir := historyDirFlag(history.Dir())
	cmd.Flags().Var(&dir, "history-dir", "read the history from here, such as from a copy")
	return &dir
}

func (f *historyDirFlag) String() string { return string(*f) }
func (*historyDirFlag) Type() string     { return "folder" }

func (f *historyDirFlag) Set(s string) error {
	*f = historyDirFlag(s)
	_, err := os.Stat(s)
	return err
}

// sinceFlag is the value of --since.
type sinceFlag struct{ time.Time }

func (*sinceFlag) String() string { return "" }
func (*sinceFlag) Type() string   { return "time" }

func (m *sinceFlag) Set(s string) error {
	if age, err := time.ParseDuration(s); err == nil && age >= 0 {
		m.Time = time.Now().Add(-age)
		return nil
	}
	if number, ok := strings.CutSuffix(s, "d"); ok {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			m.Time = time.Now().UTC().AddDate(0, 0, -int(days))
			return nil
		}
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, "2006-01-02 15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, s, time.Local); err == nil {
			m.Time = t
			return nil
		}
	}
	return errors.New(`it is neither an age such as 90m or 7d, nor a time such as "2026-03-01 02:00"`)
}

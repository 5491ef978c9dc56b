package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/cli"
)

// A query is what status and explain share: where the node's state comes from, and the output format.
type query struct {
	cmd    *cobra.Command
	flags  *config.Flags
	output cli.Format
}

// snapshotFlags are the config flags of a command that takes a snapshot where crilens is not running.
var snapshotFlags = []string{"config", "admin-socket", "runtime-endpoint", "image-endpoint", "kubeconfig", "node-name"}

func newQuery(cmd *cobra.Command, configFlags ...string) *query {
	q := &query{cmd: cmd, output: cli.Text}
	cmd.Flags().SortFlags = false
	cmd.Flags().VarP(&q.output, "output", "o", "text or json")
	q.flags = addConfigFlags(cmd, configFlags...)
	return q
}

// ask calls use with the running crilens. If that gives no answer, it calls use again with a snapshot of the node.
func (q *query) ask(ctx context.Context, use func(admin.Source) error) error {
	cfg, err := q.load()
	if err != nil {
		return withRootHint(err)
	}
	err = use(admin.NewClient(cfg.AdminSocket))
	switch {
	case errors.Is(err, admin.ErrNoAnswer):
		fmt.Fprintf(q.cmd.ErrOrStderr(), "warning: %v; taking a snapshot instead\n", err)
	case !errors.Is(err, admin.ErrNotRunning):
		return withRootHint(err)
	}
	return withRootHint(observer.Snapshot(ctx, cfg, use))
}

// load ignores the default file if it is broken: a half-made edit must not keep anyone from seeing a stuck pod.
func (q *query) load() (*config.Config, error) {
	cfg, err := q.flags.Load()
	if err == nil || q.flags.File() != "" || q.cmd.Flags().Set("config", os.DevNull) != nil {
		return cfg, err
	}
	cfg, flagErr := q.flags.Load()
	if flagErr == nil && !errors.Is(err, fs.ErrPermission) {
		fmt.Fprintf(q.cmd.ErrOrStderr(), "warning: going on without the configuration file: %v\n", err)
	}
	return cfg, flagErr
}

// withRootHint also reads the error's text, since gRPC passes on no more than that of a failed dial.
func withRootHint(err error) error {
	if err != nil && os.Geteuid() != 0 && strings.Contains(err.Error(), fs.ErrPermission.Error()) {
		return fmt.Errorf("%w\nOnly root may look at the node's pods: run the same command with sudo", err)
	}
	return err
}

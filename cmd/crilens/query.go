package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/observer"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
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

func explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain [NAMESPACE/]POD",
		Short: "Say what holds a pod up, and what to do about it",
		Long: "Inspect a pod now, and show the cause of its wait, the evidence, advice, and where its time went.\n" +
			"A name means its newest pod; a UID works too. A pod that was slow and is gone is explained from the history.\n" +
			"Where crilens is not running, it watches the node for a few seconds and answers from that.",
		Example: "  sudo crilens explain shop/web-0\n  sudo crilens explain web-0 -o json\n" +
			"  sudo crilens explain web-0 --record web-0.json\n  crilens explain --replay web-0.json",
	}
	verbose := cmd.Flags().BoolP("verbose", "v", false, "also show all that was seen, and every step")
	namespace := cmd.Flags().StringP("namespace", "n", "", "the pod's `namespace`, as for kubectl")
	q := newQuery(cmd, snapshotFlags...)
	logs := cli.LogsFlag(cmd, &q.output)
	record := cmd.Flags().String("record", "", "also save the evidence behind the answer to this new `file`")
	replay := cmd.Flags().String("replay", "", "answer from a `file` that --record has saved, on any machine")
	dir := addHistoryFlag(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch replays, records := cmd.Flags().Changed("replay"), cmd.Flags().Changed("record"); {
		case replays && (len(args) > 0 || records || *namespace != ""):
			return errors.New("--replay takes no pod, --namespace or --record: the file has the pod")
		case replays && *replay == "", records && *record == "":
			return errors.New("the name of the recording's file is empty")
		case replays:
			return nil
		case len(args) != 1:
			return errors.New(`name one pod, as POD or NAMESPACE/POD; "crilens status" lists them`)
		}
		return admin.CheckPodName(args[0])
	}
	answer := func(ctx context.Context, args []string) (view.Explanation, error) {
		if *replay != "" {
			r, err := recording.Load(*replay)
			if err != nil {
				return view.Explanation{}, err
			}
			return r.Replay(*verbose), nil
		}
		pod, err := inNamespace(*namespace, args[0])
		if err != nil {
			return view.Explanation{}, err
		}
		if *record != "" {
			if err := cli.CheckNewFile(*record); err != nil {
				return view.Explanation{}, err
			}
		}
		var r recording.Recording
		err = q.ask(ctx, func(source admin.Source) (err error) {
			if *record == "" {
				r.Answer, err = source.Explain(ctx, pod, view.Detail{Verbose: *verbose, Logs: logs()})
			} else {
				r, err = source.Record(ctx, pod)
			}
			return err
		})
		if r.Answer, err = addHistory(ctx, *dir, pod, r.Answer, err); err == nil && *record != "" {
			r, err = r.Save(*record)
		}
		return r.Replay(*verbose), err
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		explanation, err := answer(cmd.Context(), args)
		if err != nil {
			return err
		}
		return cli.Print(q.output, explanation, func(s terminal.Screen, e view.Explanation) error { return s.Explain(e, *verbose) })
	}
	return cmd
}

// inNamespace joins the value of -n, if any, and a pod's name as kubectl takes it.
func inNamespace(namespace, pod string) (string, error) {
	if namespace == "" {
		return pod, nil
	}
	if pod = namespace + "/" + strings.TrimPrefix(pod, "pod/"); strings.Count(pod, "/") > 1 {
		return "", cli.Usage(errors.New("give the namespace once: with --namespace, or as NAMESPACE/POD"))
	}
	return pod, nil
}

// historyLimit is how long a hung disk may delay an answer that the node has already given.
const historyLimit = 2 * time.Second

// addHistory adds what the history in dir has on a pod to the node's answer, or answers from it if the node could not.
func addHistory(ctx context.Context, dir, pod string, e view.Explanation, nodeErr error) (view.Explanation, error) {
	name := pod
	if nodeErr == nil {
		limited, cancel := context.WithTimeout(ctx, historyLimit)
		defer cancel()
		ctx, name = limited, e.Ref.String()
	}
	pods, notes, err := history.Find(ctx, dir, name)
	if err != nil && !errors.Is(err, fs.ErrPermission) { // a user who may not read it cannot ask the node either
		notes = append(notes, "The history cannot be read: "+err.Error())
	}
	if nodeErr == nil {
		e = answers.WithPast(e, pod, pods)
	} else if e, err = answers.FromPast(pod, pods, nodeErr, time.Now()); err != nil {
		for _, note := range notes {
			err = fmt.Errorf("%w\n%s", err, note)
		}
		return e, err
	}
	e.Notes = append(e.Notes, notes...)
	return e, nil
}

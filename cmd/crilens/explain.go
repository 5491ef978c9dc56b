package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/answers"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/output/history"
	"github.com/crilens/crilens/internal/output/recording"
	"github.com/crilens/crilens/internal/output/terminal"
	"github.com/crilens/crilens/internal/view"
)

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
		pod := args[0]
		if *namespace != "" {
			// kubectl's own way to write the name.
			pod = *namespace + "/" + strings.TrimPrefix(pod, "pod/")
			if strings.Count(pod, "/") > 1 {
				return view.Explanation{}, cli.Usage(errors.New("give the namespace once: with --namespace, or as NAMESPACE/POD"))
			}
		}
		if *record != "" {
			if err := cli.CheckNewFile(*record); err != nil {
				return view.Explanation{}, err
			}
		}
		var r recording.Recording
		err := q.ask(ctx, func(source admin.Source) (err error) {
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

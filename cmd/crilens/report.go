package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/spf13/cobra"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/internal/install/bugreport"
	"github.com/crilens/crilens/internal/node/try"
	"github.com/crilens/crilens/internal/output/admin"
	"github.com/crilens/crilens/internal/output/cli"
	"github.com/crilens/crilens/internal/view"
)

// reportLimit leaves the worker time to write its file after it has given up on what hangs.
const reportLimit = 27 * time.Second

func reportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report [[NAMESPACE/]POD]",
		Short: "Write one Markdown file to attach to a bug report",
		Long: "Write the versions, the platform, doctor, a pod's cause, evidence and timeline, recent history and goroutine stacks\n" +
			"to a Markdown file, and print its name. Without a pod, it takes up to three that are worst off.\n" +
			"It ends within 30 seconds whatever is stuck, and names what it could not get. It sends nothing anywhere.",
		Example: "  sudo crilens report shop/web-0\n  sudo crilens report --anonymize --file - >report.md",
		Args: func(_ *cobra.Command, args []string) error {
			switch len(args) {
			case 0:
				return nil
			case 1:
				return admin.CheckPodName(args[0])
			}
			return errors.New("name one pod, as POD or NAMESPACE/POD, or none")
		},
	}
	o := bugreport.Options{Version: versionLine(), AddHistory: addHistory}
	cmd.Flags().SortFlags = false
	namespace := cmd.Flags().StringP("namespace", "n", "", "the pod's `namespace`, as for kubectl")
	cmd.Flags().BoolVar(&o.Anonymize, "anonymize", false, "replace the names of pods, namespaces, nodes and images, and addresses")
	file := cmd.Flags().StringP("file", "f", "", "the new `file` to write, or - for standard output (default: crilens-report-TIME.md)")
	q := &query{cmd: cmd, flags: addConfigFlags(cmd, snapshotFlags...)}
	o.Load = func() (cfg *config.Config, broken, err error) {
		if cfg, broken = q.flags.Load(); broken != nil {
			cfg, err = q.load()
		}
		return cfg, broken, err
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if len(args) > 0 {
			if o.Pod, err = inNamespace(*namespace, args[0]); err != nil {
				return err
			}
		} else if *namespace != "" {
			return cli.Usage(errors.New("--namespace is that of a pod: name one"))
		}
		if os.Getenv(workerVar) == "" {
			return runReportWorker(cmd)
		}
		return json.NewEncoder(os.Stdout).Encode(writeReport(cmd.Context(), o, *file))
	}
	return cmd
}

// workerVar marks the process that does the work of "crilens report".
const workerVar = "CRILENS_REPORT_WORKER"

// reportResult is what the worker hands back.
type reportResult struct {
	// Output is the file's name, or the report itself.
	Output   string
	Warnings []string
	Error    string
}

// runReportWorker runs the same command in a child, and does not wait for that to exit. A process cannot exit while one
// of its threads is stuck in the kernel, as on a suspended device, and the user's shell would wait with it.
func runReportWorker(cmd *cobra.Command) error {
	ctx, cancel := context.WithTimeout(cmd.Context(), reportLimit)
	defer cancel()
	worker := exec.CommandContext(ctx, "/proc/self/exe")
	worker.Args, worker.Env = os.Args, append(os.Environ(), workerVar+"=1")
	// Hiding that it is a file gives the worker a pipe, so that it cannot keep a terminal or a pipeline open.
	worker.Stderr = struct{ io.Writer }{cmd.ErrOrStderr()}
	result, ended, err := try.Within(ctx, func() (result reportResult, err error) {
		out, err := worker.StdoutPipe()
		if err == nil {
			err = worker.Start()
		}
		if err == nil && json.NewDecoder(out).Decode(&result) != nil {
			err = errors.Join(errors.New("no result"), worker.Wait())
		}
		return result, err
	})
	if !ended {
		return fmt.Errorf(`the report was not written within %s; if its directory is on a disk that hangs, use "--file -"`, reportLimit)
	} else if err != nil {
		return fmt.Errorf("the process that gathers the report failed: %w", err)
	}
	for _, warning := range result.Warnings {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning:", warning)
	}
	_, err = io.WriteString(cmd.OutOrStdout(), result.Output)
	if result.Error != "" {
		err = errors.New(result.Error)
	}
	return err
}

func writeReport(ctx context.Context, o bugreport.Options, file string) (result reportResult) {
	report, err := bugreport.Gather(ctx, o)
	if errors.As(err, new(*view.NoSuchPod)) {
		result.Error = err.Error()
	} else if err != nil {
		return reportResult{Error: withRootHint(err).Error()}
	}
	for _, missing := range report.Missing {
		result.Warnings = append(result.Warnings, "the report lacks "+missing.String())
	}
	if len(report.Missing) > 0 && os.Geteuid() != 0 {
		result.Warnings = append(result.Warnings, "only root may look at the node's pods: run the same command with sudo")
	}
	if result.Output = report.Markdown(); file == "-" {
		return result
	}
	if file == "" {
		file = report.Time.UTC().Format("crilens-report-20060102-150405.md")
	}
	if err := cli.WriteNewFile(file, result.Output); err != nil {
		return reportResult{Error: fmt.Sprintf(`%v; give --file another name, or "-" for standard output`, err)}
	}
	result.Output = file + "\n"
	return result
}

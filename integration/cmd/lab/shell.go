package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"

	"github.com/crilens/crilens/config"
	"github.com/crilens/crilens/integration/internal/lab"
)

const welcome = `
This shell is on a throwaway node; leaving it ends the node. Try:

  kubectl run web --image ` + lab.BusyboxImage + `
  kubectl crilens status
  crilens explain default/web
  tail /var/log/lab/crilens.log

`

// shell runs a shell, or the command in args, on a new node.
func shell(r *run, args []string) {
	options := lab.Options{Controllers: true}
	flags := flag.NewFlagSet("lab shell", flag.ExitOnError)
	flags.BoolVar(&options.WithoutCrilens, "direct", false, "point the kubelet at containerd, and do not start the proxy")
	systemd := flags.Bool("systemd", false, "as -direct, under systemd, to try \"crilens install\" or the chart")
	flags.BoolVar(&options.Jaeger, "jaeger", false, "start Jaeger, with its query API on 127.0.0.1:16686 of the node")
	flags.Func("config", "crilens's config `file`", func(path string) error {
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		parsed, err := config.Parse(path, text)
		if err != nil {
			return err
		}
		options.Config, options.Mode = string(text), parsed.Mode
		return nil
	})
	_ = flags.Parse(args) // exits on an error

	r.Logf("starting a node")
	start := lab.Start
	if *systemd {
		start = lab.StartSystemd
	}
	n := start(r, options)
	n.InstallPlugin()
	argv := flags.Args()
	if len(argv) == 0 {
		fmt.Print(welcome)
		argv = []string{"bash", "--norc"}
	}
	cmd := n.Command(context.Background(), argv...)
	cmd.Env = append(cmd.Env, "TERM="+os.Getenv("TERM"), `PS1=lab:\w# `)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// Ctrl-C is for the command.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	// A shell's status is only that of the last thing typed.
	if err := cmd.Run(); err != nil && flags.NArg() > 0 {
		r.Errorf("%s: %v", argv[0], err)
	}
}

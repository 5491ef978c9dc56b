package main

import (
	"encoding/json"
	"errors"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/crilens/crilens/internal/cluster"
)

// connection is the flags that say which cluster to ask, and as whom.
type connection struct {
	kube           *genericclioptions.ConfigFlags
	chartNamespace string
}

func newConnection(root *cobra.Command) *connection {
	c := &connection{kube: genericclioptions.NewConfigFlags(true)}
	c.kube.CacheDir = nil // nothing is discovered, so nothing is cached
	c.kube.AddFlags(root.PersistentFlags())
	root.PersistentFlags().StringVar(&c.chartNamespace, "crilens-namespace", "crilens", "the `namespace` of crilens's Helm chart, and of the pod of --debug-node")
	completeFlag(root, "namespace", c.complete(namespaces))
	completeFlag(root, "crilens-namespace", c.complete(namespaces))
	completeFlag(root, "context", c.contexts)
	return c
}

// open returns a client, and the namespace of -n or else of the kubeconfig's context.
func (c *connection) open() (*cluster.Client, string, error) {
	namespace, _, err := c.kube.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return nil, "", err
	}
	config, err := c.kube.ToRESTConfig()
	if err != nil {
		return nil, "", err
	}
	client, err := cluster.NewClient(config, c.chartNamespace)
	return client, namespace, err
}

// debugFlags are --debug-node and what goes with it.
type debugFlags struct {
	cmd    *cobra.Command
	wanted bool
	image  string
}

func newDebugFlags(cmd *cobra.Command) *debugFlags {
	d := &debugFlags{cmd: cmd}
	cmd.Flags().BoolVar(&d.wanted, "debug-node", false, "take a snapshot on the node, with a short-lived pod that runs as root there")
	cmd.Flags().StringVar(&d.image, "image", "", "the crilens `image` for --debug-node (default: that of the Helm chart)")
	return d
}

// debug is nil without --debug-node. The pod goes into namespace unless --crilens-namespace or the chart says otherwise.
func (d *debugFlags) debug(client *cluster.Client, namespace string) (*cluster.Debug, error) {
	switch {
	case !d.wanted && d.image != "":
		return nil, usageError{errors.New("--image is for --debug-node")}
	case !d.wanted:
		return nil, nil
	case d.cmd.Flags().Changed("crilens-namespace"):
		namespace = client.ChartNamespace
	}
	return &cluster.Debug{Image: d.image, Namespace: namespace, Log: d.cmd.ErrOrStderr()}, nil
}

// output is the value of -o.
type output string

const asJSON output = "json"

func newOutput(cmd *cobra.Command) *output {
	o := new(output("text"))
	cmd.Flags().VarP(o, "output", "o", "text or json")
	completeFlag(cmd, "output", cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp))
	return o
}

// newLogsFlag adds --logs, and returns whether to quote. JSON is for programs and files, so it never does.
func newLogsFlag(cmd *cobra.Command, format *output) func() bool {
	logs := cmd.Flags().Bool("logs", term.IsTerminal(int(os.Stdout.Fd())), "quote events and statuses, which may hold secrets, as on a terminal; never in JSON")
	return func() bool { return *logs && *format != asJSON }
}

func (o *output) String() string { return string(*o) }
func (*output) Type() string     { return "format" }

func (o *output) Set(s string) error {
	if s = strings.ToLower(s); s != "text" && output(s) != asJSON {
		return errors.New("it is neither text nor json")
	}
	*o = output(s)
	return nil
}

func jsonEncoder(indent string) *json.Encoder {
	e := json.NewEncoder(os.Stdout)
	e.SetEscapeHTML(false)
	e.SetIndent("", indent)
	return e
}

package main

import (
	"errors"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/crilens/crilens/internal/cluster"
	"github.com/crilens/crilens/internal/output/cli"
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

func formatFlag(cmd *cobra.Command) *cli.Format {
	format := cli.Text
	cmd.Flags().VarP(&format, "output", "o", "text or json")
	completeFlag(cmd, "output", cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp))
	return &format
}

// scopeFlags adds -A and --node. The function that it returns is open, with those flags applied to a scope.
func (c *connection) scopeFlags(cmd *cobra.Command) func() (*cluster.Client, cluster.Scope, error) {
	everywhere := cmd.Flags().BoolP("all-namespaces", "A", false, "the pods of all namespaces")
	node := cmd.Flags().String("node", "", "only the pods on the node of this `name`")
	completeFlag(cmd, "node", c.complete(nodes))
	return func() (*cluster.Client, cluster.Scope, error) {
		client, namespace, err := c.open()
		if *everywhere {
			namespace = ""
		}
		return client, cluster.Scope{Namespace: namespace, Node: *node}, err
	}
}

// answerFlags are those that status and explain share.
type answerFlags struct {
	cmd       *cobra.Command
	format    *cli.Format
	logs      func() bool
	debugNode bool
	image     string
}

func newAnswerFlags(cmd *cobra.Command) *answerFlags {
	f := &answerFlags{cmd: cmd, format: formatFlag(cmd)}
	f.logs = cli.LogsFlag(cmd, f.format)
	cmd.Flags().BoolVar(&f.debugNode, "debug-node", false, "take a snapshot on the node, with a short-lived pod that runs as root there")
	cmd.Flags().StringVar(&f.image, "image", "", "the crilens `image` for --debug-node (default: that of the Helm chart)")
	return f
}

// open is conn.open, with these flags applied. debug is nil without --debug-node. Its pod goes into the command's
// namespace unless --crilens-namespace or the chart says otherwise.
func (f *answerFlags) open(conn *connection) (client *cluster.Client, namespace string, debug *cluster.Debug, err error) {
	if !f.debugNode && f.image != "" {
		return nil, "", nil, cli.Usage(errors.New("--image is for --debug-node"))
	}
	if client, namespace, err = conn.open(); err != nil {
		return nil, "", nil, err
	}
	client.Logs = f.logs()
	if f.debugNode {
		debug = &cluster.Debug{Image: f.image, Namespace: namespace, Log: f.cmd.ErrOrStderr()}
		if f.cmd.Flags().Changed("crilens-namespace") {
			debug.Namespace = client.ChartNamespace
		}
	}
	return client, namespace, debug, nil
}
